package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"

	"github.com/goxprt/xprt/verbs"
)

const orderRounds = 8

func (t target) checkOrder(ctx context.Context) (string, error) {
	return t.withPair(ctx, false, func(p *pair) (string, error) {
		for range orderRounds {
			if err := p.readThenSend(ctx); err != nil {
				return "", err
			}
		}
		return "a Send completes after the RDMA Read before it, whose data is then in place", nil
	})
}

// readThenSend posts a large Read with an empty Send behind it, which is done far sooner.
func (p *pair) readThenSend(ctx context.Context) error {
	c, remote := &p.client, p.server.mr
	_, _ = rand.Read(remote.Bytes()) // never fails
	if err := p.server.receive(idReceive); err != nil {
		return err
	}
	_, err := c.qp.PostSend([]verbs.SendWR{
		{
			ID: idRead, Op: verbs.OpRead, Flags: verbs.SendSignaled,
			Buf: c.mr.Bytes(), LKey: c.mr.LKey(), RemoteAddr: remote.Addr(), RKey: remote.RKey(),
		},
		{ID: idSend, Flags: verbs.SendSignaled},
	})
	if err != nil {
		return err
	}
	for _, id := range []uint64{idRead, idSend} {
		wc, err := p.awaitFunc(ctx, c, func(verbs.WC) bool { return true })
		switch {
		case err != nil:
			return err
		case wc.Status != verbs.StatusOK:
			return fmt.Errorf("an RDMA Read with a Send behind it: %w", statusError(wc.Status))
		case wc.ID != id:
			return errors.New("a Send completed ahead of the RDMA Read that was posted before it")
		case !bytes.Equal(c.mr.Bytes(), remote.Bytes()):
			return errors.New("an RDMA Read completed before its data was in place")
		}
	}
	_, err = p.await(ctx, &p.server, idReceive)
	return err
}
