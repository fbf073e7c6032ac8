//go:build linux && cgo

package standin_test

import (
	"context"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"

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

// repeatCall has the client and the server take turns on one processor. Neither spins or sleeps, so
// the work does not depend on timing.
func repeatCall(b *testing.B, call *rpc.Call, handler rpc.Handler) {
	if !standin.Running() {
		b.Skip("needs the stand-in: go run ./internal/standin/run go test -run - -bench . ./internal/standin")
	}
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	cfg := &rpc.Config{Transport: config()}
	cfg.Transport.Polling, cfg.Transport.Provider = transport.PollBusy, yieldingProvider{provider}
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

// A yieldingCQ lets the other end run when it is empty. The other types only lead to it.
type (
	yieldingProvider struct{ verbs.Provider }
	yieldingListener struct{ verbs.Listener }
	yieldingEndpoint struct{ verbs.Endpoint }
	yieldingDevice   struct{ verbs.Device }
	yieldingCQ       struct{ verbs.CQ }
)

func (p yieldingProvider) Listen(addr string, opt verbs.ListenOptions) (verbs.Listener, error) {
	ln, err := p.Provider.Listen(addr, opt)
	return yieldingListener{ln}, err
}

func (p yieldingProvider) Resolve(ctx context.Context, addr string, opt verbs.PathOptions) (verbs.Endpoint, error) {
	e, err := p.Provider.Resolve(ctx, addr, opt)
	return yieldingEndpoint{e}, err
}

func (l yieldingListener) Next() (verbs.Endpoint, verbs.ConnParams, error) {
	e, params, err := l.Listener.Next()
	return yieldingEndpoint{e}, params, err
}

func (e yieldingEndpoint) Device() verbs.Device { return yieldingDevice{e.Endpoint.Device()} }

func (e yieldingEndpoint) CreateQP(pd verbs.PD, cfg verbs.QPConfig) (verbs.QP, error) {
	cfg.CQ = cfg.CQ.(yieldingCQ).CQ
	return e.Endpoint.CreateQP(pd, cfg)
}

func (d yieldingDevice) CreateCQ(size int) (verbs.CQ, error) {
	cq, err := d.Device.CreateCQ(size)
	return yieldingCQ{cq}, err
}

func (c yieldingCQ) Poll(wcs []verbs.WC) (int, error) {
	if n, err := c.CQ.Poll(wcs); n > 0 || err != nil {
		return n, err
	}
	runtime.Gosched()
	return c.CQ.Poll(wcs)
}
