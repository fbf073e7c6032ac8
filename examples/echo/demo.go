package main

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/transport/rpc"
)

const (
	rounds    = 100      // round trips during which the link is broken
	roundSize = 64 << 10 // the bytes in each of them
	pings     = 1000     // small round trips on a link that is left alone
)

// streamDemo runs a server and a client, and breaks the link between them in mid-transfer.
func streamDemo(addr string, out io.Writer) error {
	ln, err := transport.Listen(addr, nil)
	if err != nil {
		return err
	}
	ctx, stop := context.WithCancel(context.Background())
	served := make(chan struct{})
	go func() { serve(ctx, ln); close(served) }()
	defer func() { stop(); <-served }()

	conn, err := transport.Dial(ctx, ln.URL(), nil)
	if err != nil {
		return err
	}
	defer conn.Close()

	broken, err := measure(conn, rounds, roundSize, conn.Reconnect)
	if err != nil {
		return err
	}
	steady, err := measure(conn, pings, 64, nil)
	if err != nil {
		return err
	}
	stats := conn.Stats()
	if stats.Fallback != "" {
		stats.Provider += " (" + stats.Fallback + ")"
	}
	fmt.Fprintf(out, "provider    %s\n", stats.Provider)
	fmt.Fprintf(out, "bytes       %d echoed and verified, %d sent again\n", stats.BytesReceived, stats.ReplayedBytes)
	fmt.Fprintf(out, "reconnects  %d\n", stats.Reconnects)
	fmt.Fprintf(out, "latency     %v for 64 B; %v for 64 KiB through a link failure (medians)\n", steady, broken)
	return nil
}

// rpcDemo runs a server and a client, and breaks the link while calls are running. It checks that each
// call ran exactly once all the same.
func rpcDemo(addr string, out io.Writer) error {
	var runs atomic.Uint64
	var toBreak atomic.Pointer[rpc.Client] // while it is set, each call breaks this client's link
	srv, err := listenRPC(addr, func() {
		runs.Add(1)
		if c := toBreak.Load(); c != nil {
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

	toBreak.Store(c)
	broken, err := measure(&rpcEchoer{client: c}, rounds, roundSize, nil)
	if err != nil {
		return err
	}
	toBreak.Store(nil)
	steady, err := measure(&rpcEchoer{client: c}, pings, 64, nil)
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

// An rpcEchoer lets measure use RPC as if it were a stream: each Write makes a call, and Read returns
// its result.
type rpcEchoer struct {
	client *rpc.Client
	call   rpc.Call
	echoed bytes.Reader
}

func (e *rpcEchoer) Write(p []byte) (int, error) {
	e.call.Proc, e.call.Data = echoProc, p
	if err := e.client.Do(context.Background(), &e.call); err != nil {
		return 0, err
	}
	data, _, err := rpc.Opaque(e.call.Results)
	e.echoed.Reset(data)
	return len(p), err
}

func (e *rpcEchoer) Read(p []byte) (int, error) { return e.echoed.Read(p) }

// measure echoes n blocks of random bytes, checks them, and returns the median round trip.
func measure(conn io.ReadWriter, n, size int, midway func()) (time.Duration, error) {
	random := rand.NewChaCha8([32]byte{})
	sent, got, times := make([]byte, size), make([]byte, size), make([]time.Duration, n)
	for i := range times {
		_, _ = random.Read(sent)
		began := time.Now()
		if err := send(conn, sent, midway); err != nil {
			return 0, err
		}
		if _, err := io.ReadFull(conn, got); err != nil {
			return 0, err
		}
		times[i] = time.Since(began)
		if !bytes.Equal(sent, got) {
			return 0, fmt.Errorf("block %d came back changed", i)
		}
	}
	slices.Sort(times)
	return times[n/2].Round(100 * time.Nanosecond), nil
}

// send writes block. If midway is not nil, send calls it between the two halves.
func send(w io.Writer, block []byte, midway func()) error {
	if midway != nil {
		if _, err := w.Write(block[:len(block)/2]); err != nil {
			return err
		}
		midway()
		block = block[len(block)/2:]
	}
	_, err := w.Write(block)
	return err
}
