package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"github.com/goxprt/xprt/transport"
)

// streamServer echoes until ctx ends.
func streamServer(ctx context.Context, addr string, out io.Writer) error {
	ln, err := transport.Listen(addr, nil)
	if err != nil {
		return err
	}
	fmt.Fprintln(out, "listening on", ln.URL())
	serve(ctx, ln)
	return nil
}

// serve is the echo server that one would write for TCP. It has no code for link failures, because a
// Conn hides them.
func serve(ctx context.Context, ln *transport.Listener) {
	context.AfterFunc(ctx, func() { ln.Close() })
	var conns sync.WaitGroup
	defer conns.Wait()
	for {
		conn, err := ln.Accept()
		if err != nil {
			return
		}
		conns.Go(func() {
			defer conn.Close()
			// A deadline in the past ends the copy when the server stops.
			stop := context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Now()) })
			defer stop()
			if _, err := io.Copy(conn, conn); err != nil && ctx.Err() == nil {
				fmt.Fprintln(os.Stderr, "echo:", err)
			}
		})
	}
}

// streamClient copies in to the server, and the echo to out.
func streamClient(addr string, breakEvery time.Duration, in io.Reader, out, report io.Writer) error {
	conn, err := transport.Dial(context.Background(), addr, nil)
	if err != nil {
		return err
	}
	defer conn.Close()
	stopBreaking := every(breakEvery, conn.Reconnect) // Reconnect drops the link, as a failure would
	defer stopBreaking()

	sent := make(chan error, 1)
	go func() {
		_, err := io.Copy(conn, in)
		// Report before CloseWrite, so that the report is there by the time that the echo ends.
		sent <- err
		_ = conn.CloseWrite()
	}()
	if _, err := io.Copy(out, conn); err != nil {
		return err
	}
	stats := conn.Stats()
	if len(sent) == 0 || stats.BytesReceived != stats.BytesSent {
		return fmt.Errorf("the server hung up early, after echoing %d bytes", stats.BytesReceived)
	}
	if err := <-sent; err != nil {
		return err
	}
	fmt.Fprintf(report, "provider %s, %d bytes echoed, %d reconnects\n", stats.Provider, stats.BytesReceived, stats.Reconnects)
	return nil
}
