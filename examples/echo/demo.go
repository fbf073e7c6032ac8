package main

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/goxprt/xprt/transport"
)

const (
	rounds    = 100      // each breaks the link once
	roundSize = 64 << 10 // with this much in flight
	pings     = 1000
)

// demo runs a server and a client, and breaks the link between them in mid-transfer.
func demo(addr string, out io.Writer) error {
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

// measure echoes n blocks of random bytes, and returns the median round trip.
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

// send writes block, and calls midway, if there is one, when half of it is on its way.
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
