package calls

import (
	"context"
	"errors"

	"github.com/goxprt/xprt/internal/bulk"
	"github.com/goxprt/xprt/internal/quota"
)

// unfetched is the part of the peer's payload that does not come by itself: its head or its Data, or both. It ends where
// the payload does, unless the Data is left for later.
type unfetched struct {
	offer      uint32 // if it may be pulled; else 0
	at         int    // where it starts in the payload
	head, data []byte // where it goes
	last       bool   // nothing of the payload follows it
	claim      *quota.Claim
}

// fetchLocked returns when all of r has come. It pulls what it can, and grants the remainder. It releases mu meanwhile.
func (x *exchange) fetchLocked(ctx context.Context, r unfetched) error {
	if r.offer == 0 {
		return x.grantLocked(ctx, r)
	}
	for section, into := range [...][]byte{bulk.Head: r.head, bulk.Data: r.data} {
		done, err := x.pullLocked(ctx, &r, section, into)
		if errors.Is(err, bulk.ErrNoKey) {
			err = x.grantLocked(ctx, unfetched{at: r.at + done, head: into[done:], claim: r.claim})
		}
		if err != nil {
			return err
		}
		r.at += len(into)
	}
	return nil
}

func (x *exchange) pullLocked(ctx context.Context, r *unfetched, section int, into []byte) (done int, err error) {
	if !bulk.Worth(len(into)) {
		return 0, bulk.ErrNoKey
	}
	t, moved := x.trunk, func(int) {}
	if r.claim != nil {
		moved = r.claim.Moved
	}
	t.flushAndUnlock()
	defer t.mu.Lock()
	return t.bulk.Pull(ctx, r.offer, section, into, moved)
}

// grantLocked has r sent in pieces, and waits for them. It releases mu meanwhile.
func (x *exchange) grantLocked(ctx context.Context, r unfetched) error {
	t, size := x.trunk, len(r.head)+len(r.data)
	if size == 0 {
		return nil
	}
	x.expectLocked(&x.grant, r.head, r.data, r.claim)
	x.grant = grant{exchange: x, open: true, last: r.last}
	x.sendGrantLocked(r.at, size)
	for x.grant.open && ctx.Err() == nil && t.phase != ended {
		t.waitLocked(ctx, &x.waiter)
	}
	if !x.grant.open {
		return nil
	}
	x.in.discard()
	return errors.Join(ctx.Err(), errCutShort)
}

var errCutShort = errors.New("the payload did not all come")

// A grant is the sink of the bytes that grantLocked waits for.
type grant struct {
	*exchange
	open, last bool
}

func (g *grant) arrivedLocked() {
	g.open = false
	if g.stream != nil {
		g.stream.flowing = g.last
	}
	g.trunk.wakeLocked(&g.waiter)
}
