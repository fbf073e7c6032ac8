package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/goxprt/xprt/transport/rpc"
)

// echoProc names the procedure, as in ONC RPC. Its argument and its result are one byte string (an XDR
// opaque).
var echoProc = rpc.Proc{Program: 0x20000e00, Version: 1, Procedure: 1}

const (
	rpcBlock        = 256 << 10 // the most input that the client sends in one call
	shutdownTimeout = 5 * time.Second
)

// listenRPC serves echoProc. The handler calls onCall each time that it runs.
func listenRPC(addr string, onCall func()) (*rpc.Server, error) {
	var mux rpc.Mux
	mux.Handle(echoProc, func(_ context.Context, req *rpc.Request, reply *rpc.Reply) error {
		onCall()
		req.Release() // the handler keeps no part of Args, so their memory may be reused once it has returned
		data, _, err := rpc.Opaque(req.Args)
		if err != nil {
			return err
		}
		return reply.WriteData(data)
	})
	return rpc.Listen(addr, &mux, nil)
}

// rpcServer echoes until ctx ends, and then finishes the calls in progress.
func rpcServer(ctx context.Context, addr string, out io.Writer) error {
	srv, err := listenRPC(addr, func() {})
	if err != nil {
		return err
	}
	fmt.Fprintln(out, "listening on", srv.URL())
	<-ctx.Done()
	grace, cancel := context.WithTimeout(context.Background(), shutdownTimeout)
	defer cancel()
	if err := srv.Shutdown(grace); !errors.Is(err, context.DeadlineExceeded) {
		return err
	}
	return nil // a client did not finish in time, but the server is closed all the same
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
	stopBreaking := every(breakEvery, c.Reconnect) // Reconnect drops the link, as a failure would
	defer stopBreaking()

	block := buffer.Bytes()[:rpcBlock]
	call := rpc.Call{Proc: echoProc, Into: buffer.Bytes()[rpcBlock:]} // each result is placed in Into
	echoed := 0
	for {
		n, readErr := in.Read(block)
		if readErr != nil && !errors.Is(readErr, io.EOF) {
			return readErr
		}
		if n > 0 {
			call.Data = block[:n]
			if err := c.Do(context.Background(), &call); err != nil {
				return err
			}
			if _, err := out.Write(call.ResultData); err != nil {
				return err
			}
			echoed += len(call.ResultData)
		}
		if errors.Is(readErr, io.EOF) {
			break
		}
	}
	stats := c.Stats()
	fmt.Fprintf(report, "provider %s, %d bytes echoed, %d reconnects\n", stats.Provider, echoed, stats.Reconnects)
	return nil
}
