//go:build linux && cgo

package standin_test

import (
	"context"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/internal/emptypoll"
	"github.com/goxprt/xprt/internal/standin"
	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/transport/rpc"
	"github.com/goxprt/xprt/verbs"
)

// BenchmarkSmallCall echoes 64 bytes of arguments. scripts/instructions counts it.
func BenchmarkSmallCall(b *testing.B) {
	call := rpc.Call{Proc: mirror, Args: noise(make([]byte, 64), 1)}
	repeatCall(b, &call, func(_ context.Context, req *rpc.Request, reply *rpc.Reply) error {
		req.Release()
		_, err := reply.Write(req.Args)
		return err
	})
	require.Equal(b, call.Args, call.Results)
}

// BenchmarkPageCall echoes 4 KiB of bulk data between Buffers. scripts/instructions counts it.
func BenchmarkPageCall(b *testing.B) {
	const page = 4 << 10
	buffer, err := rpc.NewBuffer(2 * page)
	require.NoError(b, err)
	defer buffer.Close()
	call := rpc.Call{Proc: mirror, Data: noise(buffer.Bytes()[:page], 1), Into: buffer.Bytes()[page:][:page]}
	repeatCall(b, &call, func(_ context.Context, req *rpc.Request, reply *rpc.Reply) error {
		req.Release()
		data, _, err := rpc.Opaque(req.Args)
		if err != nil {
			return err
		}
		return reply.WriteData(data)
	})
	require.Equal(b, call.Data, call.ResultData)
}

// BenchmarkPulledCall fetches 1 MiB of results between Buffers. scripts/instructions counts it.
func BenchmarkPulledCall(b *testing.B) {
	const size = 1 << 20
	buffer, err := rpc.NewBuffer(2 * size)
	require.NoError(b, err)
	defer buffer.Close()
	block := noise(buffer.Bytes()[:size], 1)
	call := rpc.Call{Proc: mirror, Into: buffer.Bytes()[size:][:size]}
	repeatCall(b, &call, func(_ context.Context, _ *rpc.Request, reply *rpc.Reply) error { return reply.Lend(block, nil) })
	require.Equal(b, block[:64], call.ResultData[:64]) // the stand-in may copy only the start of a transfer
}

// repeatCall has the client and the server take turns on one processor. Neither spins or sleeps, so
// the work does not depend on timing.
func repeatCall(b *testing.B, call *rpc.Call, handler rpc.Handler) {
	if !standin.Running() {
		b.Skip("needs the stand-in: go run ./internal/standin/run go test -run - -bench . ./internal/standin")
	}
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	cfg := &rpc.Config{Transport: config()}
	cfg.Transport.Polling, cfg.Transport.Provider = transport.PollBusy, emptypoll.Wrap(provider, takeTurns{})
	var mux rpc.Mux
	mux.Handle(mirror, handler)
	server, err := rpc.Listen("rdma://"+host+":0", &mux, cfg)
	require.NoError(b, err)
	defer server.Close()
	client, err := rpc.Dial(limitedContext(b), server.URL(), cfg)
	require.NoError(b, err)
	defer client.Close()
	for b.Loop() {
		call.Results = call.Results[:0]
		if err := client.Do(context.Background(), call); err != nil {
			b.Fatal(err)
		}
	}
}

// takeTurns lets the other end run when a queue is empty.
type takeTurns struct{}

func (takeTurns) Empty(cq verbs.CQ, wcs []verbs.WC) (int, error) {
	runtime.Gosched()
	return cq.Poll(wcs)
}
