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

// server echoes until ctx ends.
func server(ctx context.Context, addr string, out io.Writer) error {
	ln, err := transport.Listen(addr, nil)
	if err != nil {
		return err
	}
	fmt.Fprintln(out, "listening on", ln.URL())
	serve(ctx, ln)
	return nil
}

// serve is an ordinary echo server: link failures do not show in it.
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
			defer context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Now()) })()
			if _, err := io.Copy(conn, conn); err != nil && ctx.Err() == nil {
				fmt.Fprintln(os.Stderr, "echo:", err)
			}
		})
	}
}

// client copies in to the server and the echo to out.
func client(addr string, breakEvery time.Duration, in io.Reader, out, report io.Writer) error {
	conn, err := transport.Dial(context.Background(), addr, nil)
	if err != nil {
		return err
	}
	defer conn.Close()
	defer every(breakEvery, conn.Reconnect)()

	sent := make(chan error, 1)
	go func() {
		_, err := io.Copy(conn, in)
		sent <- err // before the server can see the end, and so before it answers with its own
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

// every calls f at intervals, unless the interval is 0, until stop is called.
func every(interval time.Duration, f func()) (stop func()) {
	done := make(chan struct{})
	go func() {
		for tick := time.Tick(interval); ; f() {
			select {
			case <-tick:
			case <-done:
				return
			}
		}
	}()
	return func() { close(done) }
}
