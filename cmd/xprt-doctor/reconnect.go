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
	for round := range uint64(breaks) {
		_, _ = rand.Read(out) // never fails
		for i, from := range ends {
			if _, err := from.Write(out); err != nil {
				return "", err
			}
			if i == 0 {
				ends[round%2].Reconnect()
			}
			if _, err := io.ReadFull(ends[1-i], in); err != nil {
				return "", fmt.Errorf("after %d reconnects: %w", client.Stats().Reconnects, err)
			}
			if !bytes.Equal(in, out) {
				return "", fmt.Errorf("data was corrupted after %d reconnects", client.Stats().Reconnects)
			}
		}
		// The data may have outrun the break, and the next break must hit a new link.
		for client.Stats().Reconnects <= round || ends[1].Stats().Reconnects <= round {
			if ctx.Err() != nil {
				return "", fmt.Errorf("no new link came after %d reconnects: %w", round, ctx.Err())
			}
			time.Sleep(time.Millisecond)
		}
	}

	c, s := client.Stats(), ends[1].Stats()
	drain := (c.DrainTime + s.DrainTime) / time.Duration(c.Reconnects+s.Reconnects)
	if c.DrainTimeouts+s.DrainTimeouts > 0 {
		return "", fmt.Errorf("%d drains timed out: the device did not give back its work requests", c.DrainTimeouts+s.DrainTimeouts)
	}
	return fmt.Sprintf("%s echoed intact through %d link failures; a drain takes %v",
		size(breaks*blockSize), c.Reconnects, drain.Round(time.Microsecond)), nil
}
