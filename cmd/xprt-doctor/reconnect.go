package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"time"

	"github.com/goxprt/xprt/transport"
)

const (
	breaks    = 10
	blockSize = 256 << 10 // well under the default window, so a block is written before its echo is read
)

// checkReconnect echoes data over a Conn, dropping the link from either side while data is in flight.
func (t target) checkReconnect(ctx context.Context) (string, error) {
	cfg := &transport.Config{Provider: t.provider, Device: t.device}
	ln, err := transport.Listen(t.provider.Name()+"://"+netip.AddrPortFrom(t.ip, 0).String(), cfg)
	if err != nil {
		return "", err
	}
	defer ln.Close()
	defer context.AfterFunc(ctx, func() { _ = ln.Close() })()
	client, err := transport.Dial(ctx, ln.URL(), &transport.Config{Provider: t.provider, Device: t.device, Source: t.ip})
	if err != nil {
		return "", err
	}
	defer client.Close()
	accepted, err := ln.Accept()
	if err != nil {
		return "", err
	}
	defer accepted.Close()
	ends := []*transport.Conn{client, accepted.(*transport.Conn)}
	deadline, _ := ctx.Deadline()
	if err := errors.Join(client.SetDeadline(deadline), accepted.SetDeadline(deadline)); err != nil {
		return "", err
	}

	out, in := make([]byte, blockSize), make([]byte, blockSize)
	echoed := 0
	// The last round breaks nothing, and so waits for the link before it.
	for round := 0; round <= breaks; round++ {
		_, _ = rand.Read(out) // never fails
		for i, from := range ends {
			if _, err := from.Write(out); err != nil {
				return "", err
			}
			if i == 0 && round < breaks {
				ends[round%2].Reconnect()
			}
			if _, err := io.ReadFull(ends[1-i], in); err != nil {
				return "", fmt.Errorf("after %d reconnects: %w", client.Stats().Reconnects, err)
			}
			if !bytes.Equal(in, out) {
				return "", fmt.Errorf("data was corrupted after %d reconnects", client.Stats().Reconnects)
			}
		}
		echoed += blockSize
	}

	c, s := client.Stats(), ends[1].Stats()
	drain := (c.DrainTime + s.DrainTime) / time.Duration(max(1, c.Reconnects+s.Reconnects))
	switch {
	case c.Reconnects < breaks:
		return "", fmt.Errorf("%d dropped links led to only %d reconnects", breaks, c.Reconnects)
	case c.DrainTimeouts+s.DrainTimeouts > 0:
		return "", fmt.Errorf("%d drains timed out: the device did not give back its work requests", c.DrainTimeouts+s.DrainTimeouts)
	}
	return fmt.Sprintf("%s echoed intact through %d link failures; a drain takes %v",
		size(int64(echoed)), c.Reconnects, drain.Round(time.Microsecond)), nil
}
