package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/transport/rpc"
)

// echoProc takes an opaque and returns it.
var echoProc = rpc.Proc{Program: 0x20000e00, Version: 1, Procedure: 1}

const (
	rpcBlock     = 256 << 10 // of the client's input in each call
	shutdownWait = 5 * time.Second
)

// listenRPC serves echoProc, and calls ran in each run of the handler.
func listenRPC(addr string, ran func()) (*rpc.Server, error) {
	var mux rpc.Mux
	mux.Handle(echoProc, func(_ context.Context, req *rpc.Request, reply *rpc.Reply) error {
		ran()
		req.Release() // nothing keeps Args, so their memory can serve the next call
		data, _, err := rpc.Opaque(req.Args)
		if err != nil {
			return err
		}
		return reply.WriteData(data)
	})
	return rpc.Listen(addr, &mux, nil)
}

// An echoer makes a call of each Write, and returns the results from Read.
type echoer struct {
	client *rpc.Client
	call   rpc.Call
	echoed bytes.Reader
}

func (e *echoer) Write(p []byte) (int, error) {
	e.call.Proc, e.call.Data = echoProc, p
	if err := e.client.Do(context.Background(), &e.call); err != nil {
		return 0, err
	}
	data, _, err := rpc.Opaque(e.call.Results)
	e.echoed.Reset(data)
	return len(p), err
}

func (e *echoer) Read(p []byte) (int, error) { return e.echoed.Read(p) }

// rpcDemo runs a server and a client, and breaks the link while calls are running.
func rpcDemo(addr string, out io.Writer) error {
	var runs atomic.Uint64
	var victim atomic.Pointer[rpc.Client]
	srv, err := listenRPC(addr, func() {
		runs.Add(1)
		if c := victim.Load(); c != nil {
			c.Reconnect()
		}
	})
	if err != nil {
		return err
	}
	defer srv.Close()
	c, err := rpc.Dial(context.Background(), srv.URL(), nil)
	if err != nil {
		return err
	}
	defer c.Close()

	victim.Store(c)
	broken, err := measure(&echoer{client: c}, rounds, roundSize, nil)
	if err != nil {
		return err
	}
	victim.Store(nil)
	steady, err := measure(&echoer{client: c}, pings, 64, nil)
	if err != nil {
		return err
	}
	stats := c.Stats()
	if runs.Load() != stats.Calls {
		return fmt.Errorf("the handler ran %d times for %d calls", runs.Load(), stats.Calls)
	}
	if stats.Fallback != "" {
		stats.Provider += " (" + stats.Fallback + ")"
	}
	fmt.Fprintf(out, "provider    %s\n", stats.Provider)
	fmt.Fprintf(out, "calls       %d echoed and verified, %d sent again, each run once\n", stats.Calls, stats.Resends)
	fmt.Fprintf(out, "reconnects  %d\n", stats.Reconnects)
	fmt.Fprintf(out, "latency     %v for 64 B; %v for 64 KiB through a link failure (medians)\n", steady, broken)
	return nil
}

// rpcServer echoes until ctx ends, and then finishes the calls in progress.
func rpcServer(ctx context.Context, addr string, out io.Writer) error {
	srv, err := listenRPC(addr, func() {})
	if err != nil {
		return err
	}
	fmt.Fprintln(out, "listening on", srv.URL())
	<-ctx.Done()
	grace, cancel := context.WithTimeout(context.Background(), shutdownWait)
	defer cancel()
	if err := srv.Shutdown(grace); !errors.Is(err, context.DeadlineExceeded) {
		return err
	}
	return nil // a client has vanished, and the server is closed all the same
}

// rpcClient sends in to the server, a block in each call, and copies the results to out. The blocks
// are in registered memory, so the device moves them without a copy.
func rpcClient(addr string, breakEvery time.Duration, in io.Reader, out, report io.Writer) error {
	buffer, err := rpc.NewBuffer(2 * rpcBlock)
	if err != nil {
		return err
	}
	defer buffer.Close()
	c, err := rpc.Dial(context.Background(), addr, nil)
	if err != nil {
		return err
	}
	defer c.Close()
	defer every(breakEvery, c.Reconnect)()

	block, echoed := buffer.Bytes()[:rpcBlock], 0
	call := rpc.Call{Proc: echoProc, Into: buffer.Bytes()[rpcBlock:]}
	for end := error(nil); !errors.Is(end, io.EOF); {
		var n int
		if n, end = in.Read(block); end != nil && !errors.Is(end, io.EOF) {
			return end
		}
		if call.Data = block[:n]; n == 0 {
			continue
		}
		if err := c.Do(context.Background(), &call); err != nil {
			return err
		}
		if _, err := out.Write(call.ResultData); err != nil {
			return err
		}
		echoed += len(call.ResultData)
	}
	stats := c.Stats()
	fmt.Fprintf(report, "provider %s, %d bytes echoed, %d reconnects\n", stats.Provider, echoed, stats.Reconnects)
	return nil
}
