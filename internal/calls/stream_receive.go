package calls

import (
	"cmp"
	"context"
	"errors"
	"io"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/bulk"
	"github.com/goxprt/xprt/internal/quota"
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/internal/wire"
)

// takeMessageLocked begins a message of x, which is nil if the call has ended.
func (t *Trunk) takeMessageLocked(x *exchange, f *codec.CallFrame) (*exchange, error) {
	m, eager := message{size: int(f.Size)}, f.Flags&codec.FlagEager != 0
	if eager {
		if err := t.chargeLocked(m.cost()); err != nil {
			return nil, err
		}
	}
	if x == nil || x.stream != nil && x.stream.ended {
		if eager {
			t.refundLocked(m.cost())
		}
		if x != nil && x.in.sink == nil {
			x.in = inPayload{left: m.size}
			return x, nil
		}
		return nil, nil
	}
	st := x.stream
	switch {
	case st == nil, !st.flowing, st.peerClosed, st.nextState != none:
		return nil, wire.Violation("a message of the call %d is out of turn", f.ID)
	case m.size > t.limit, st.unread >= streamWindow:
		return nil, wire.Violation("a message of %d bytes overruns the limit or the window of the stream %d", m.size, f.ID)
	}
	st.unread += m.cost()
	st.next, st.nextState = m, announced
	switch {
	case eager:
		st.expectNextLocked(wire.GetBuffer(m.size), byAllowance, nil)
	case m.size == 0: // it is whole already
		st.expectNextLocked(nil, byReader, nil)
	case !t.account.TryTake(m.cost()):
		t.wakeLocked(&st.receiver)
	case f.Offer != 0 && bulk.Worth(m.size):
		st.pullNextLocked(f.Offer)
	default:
		st.grantNextLocked(wire.GetBuffer(m.size), byAccount, nil)
	}
	// Empty messages wait for no grant, so many may be ahead of the last growth.
	if !eager && (m.size > 0 || t.received.unspent < m.cost()) {
		t.growLocked(m.cost())
	}
	return x, nil
}

func (st *stream) expectNextLocked(data []byte, paidBy payer, claim *quota.Claim) {
	st.next.data, st.next.paidBy, st.nextState = data, paidBy, coming
	st.expectLocked(st, data, nil, claim)
}

func (st *stream) grantNextLocked(data []byte, paidBy payer, claim *quota.Claim) {
	st.expectNextLocked(data, paidBy, claim)
	st.sendGrantLocked(0, len(data))
}

// pullNextLocked has a goroutine pull the announced message, so that its sender need not wait for a Recv. What that
// cannot pull is granted.
func (st *stream) pullNextLocked(offer uint32) {
	t, m := st.trunk, message{size: st.next.size, paidBy: byAccount}
	ctx, stop := context.WithCancel(context.Background())
	st.nextState, st.stopPull = pulling, stop
	t.workers.running.Go(func() {
		defer stop()
		m.data = wire.GetBuffer(m.size)
		done, err := t.bulk.Pull(ctx, offer, bulk.Data, m.data, func(int) {})
		if errors.Is(err, region.ErrExposed) { // the device may still reach the memory
			m.data, done = wire.GetBuffer(m.size), 0
		}
		t.mu.Lock()
		defer t.flushAndUnlock()
		if ctx.Err() != nil {
			st.refundLocked(&m)
			return
		}
		st.next, st.nextState = m, coming
		if err == nil {
			st.sendControlLocked(codec.KindPulled, 0)
			st.arrivedLocked()
			return
		}
		st.expectLocked(st, m.data[done:], nil, nil)
		st.sendGrantLocked(done, m.size-done)
	})
}

func (st *stream) arrivedLocked() {
	if all := st.whole.All(); st.next.free() && len(all) > 0 && all[len(all)-1].free() {
		all[len(all)-1].copies++
	} else {
		st.whole.Push(st.next)
	}
	st.next, st.nextState = message{}, none
	st.trunk.wakeLocked(&st.receiver)
}

// Recv implements [wire.Stream].
func (st *stream) Recv(ctx context.Context, buf []byte) ([]byte, error) {
	st.receiving.Lock()
	defer st.receiving.Unlock()
	m, err := st.awaitMessage(ctx, buf)
	if err != nil {
		return nil, err
	}
	if m.size > cap(buf) || m.paidBy == byReader && m.size > 0 {
		return m.data[:m.size:m.size], nil
	}
	defer wire.PutBuffer(m.data)
	return append(buf[:0], m.data...), nil
}

func (st *stream) awaitMessage(ctx context.Context, buf []byte) (message, error) {
	t := st.trunk
	t.mu.Lock()
	defer t.flushAndUnlock()
	for {
		switch {
		case ctx.Err() != nil:
			return message{}, ctx.Err()
		case st.whole.Len() > 0:
			return st.consumeLocked(), nil
		case st.ended, st.peerClosed:
			return message{}, cmp.Or(st.err, io.EOF)
		case st.nextState == announced:
			if m, ok := st.fetchNextLocked(ctx, buf); ok {
				return m, nil
			}
		default:
			t.waitLocked(ctx, &st.receiver)
		}
	}
}

// fetchNextLocked has the announced message come to buf, or to new memory once there is room. It releases mu meanwhile.
func (st *stream) fetchNextLocked(ctx context.Context, buf []byte) (_ message, ok bool) {
	t, size := st.trunk, st.next.size
	claim := t.account.Claim(st.level + 1) // the call's own memory waits for this
	defer claim.Release()
	if size > cap(buf) {
		t.flushAndUnlock()
		err := claim.Acquire(ctx, wire.BufferSize(size), quota.Inbound)
		if err == nil {
			buf = wire.GetBuffer(size)
		}
		t.mu.Lock()
		if err != nil || st.nextState != announced { // the reply may have begun, and has the input then
			return message{}, false
		}
	}
	st.grantNextLocked(buf[:size], byReader, &claim)
	for st.nextState == coming && st.whole.Len() == 0 && ctx.Err() == nil {
		t.waitLocked(ctx, &st.receiver)
	}
	if st.whole.Len() == 0 {
		st.dropNextLocked()
		return message{}, false
	}
	return st.consumeLocked(), true
}

// consumeLocked takes the oldest message, and frees its part of the window.
func (st *stream) consumeLocked() message {
	m := st.whole.Peek()
	if m.copies > 0 {
		st.whole.All()[0].copies--
	} else {
		st.whole.Pop()
	}
	st.refundLocked(&m)
	if st.unreported += m.cost(); st.unreported >= streamWindow/2 && !st.ended {
		st.sendControlLocked(codec.KindConsumed, st.unreported)
		st.unread, st.unreported = st.unread-st.unreported, 0
	}
	return m
}

func (st *stream) refundLocked(m *message) {
	switch m.paidBy {
	case byAllowance:
		st.trunk.refundLocked(m.cost())
	case byAccount:
		st.trunk.account.Give(m.cost())
	}
}

// dropNextLocked gives up the message that is on its way.
func (st *stream) dropNextLocked() {
	switch st.nextState {
	case coming:
		st.refundLocked(&st.next)
	case pulling:
		st.stopPull()
	}
	if st.in.sink == sink(st) {
		st.in.sink = nil
		st.in.discard()
	}
	st.next, st.nextState = message{}, none
}

// dropInputLocked frees the messages that nobody will read.
func (st *stream) dropInputLocked() {
	for st.whole.Len() > 0 {
		m := st.whole.Pop()
		st.refundLocked(&m)
	}
}
