package bulk

import (
	"context"
	"errors"
	"sync"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/quota"
	"github.com/goxprt/xprt/internal/region"
)

const (
	// maxUnasked is how many keys are given before they are asked for. Further payloads are likely to wait anyway.
	maxUnasked = 8
	// pullers is how many segments of one payload are in progress, so that one's key and copy overlap another's Reads.
	pullers = 2
	// maxPulling is how many segments of all payloads are in progress. Each holds a key, and perhaps pinned memory on both sides.
	maxPulling = 4
)

// pins reports whether keys on l cost pinned memory. Where they do not, maxUnasked and maxPulling would only add round trips.
func pins(l *link.Link) bool { return l.Domain().Attr.Pinned }

// The sections of a payload, which are offered apart so that each can land in memory of its own.
const (
	Head = iota
	Data
	sections
)

// Worth reports whether a section of n bytes is worth pulling.
func Worth(n int) bool { return n > quota.Small }

// An Offer is a payload that the peer may pull. The zero Offer is none.
type Offer struct {
	ID       uint32 // names it to the peer
	endpoint *Endpoint
	sections [sections]*Export // nil if it is not worth pulling
}

func offerHandle(id uint32, section, size int) codec.Handle {
	return codec.Handle{Serial: uint64(id)*sections + uint64(section), Size: int64(size)}
}

// Offer offers a payload, and usually queues a key to its first segment. It returns the zero Offer if the payload is
// small, or there is no link that can have keys. The caller keeps any Buffers that hold the payload open until Close.
// moved, if not nil, is told of progress; it must not block. e may be nil.
func (e *Endpoint) Offer(head [][]byte, data []byte, moved func(n int)) (o Offer) {
	size := 0
	for _, part := range head {
		size += len(part)
	}
	if e == nil || !Worth(size) && !Worth(len(data)) {
		return o
	}
	e.mu.Lock()
	ch := e.current
	if ch == nil || !ch.usable {
		e.mu.Unlock()
		return o
	}
	o = e.listLocked(head, size, data, moved)
	var first *issuedKey
	if x := o.first(); ch.offered < maxUnasked || !pins(ch.link) {
		first, _ = ch.newKeyLocked(x, codec.KeyName{Handle: x.Handle})
	}
	e.mu.Unlock()
	if first != nil {
		first.issue(false)
	}
	return o
}

func (e *Endpoint) listLocked(head [][]byte, headSize int, data []byte, moved func(n int)) Offer {
	if e.offers == nil {
		e.offers = make(map[uint64]*Export)
	}
	for e.lastOffer++; e.lastOffer == 0 || e.offers[offerHandle(e.lastOffer, Head, 0).Serial] != nil ||
		e.offers[offerHandle(e.lastOffer, Data, 0).Serial] != nil; {
		e.lastOffer++
	}
	o := Offer{ID: e.lastOffer, endpoint: e}
	list := func(section, size int, parts ...[]byte) {
		if Worth(size) {
			x := NewExport(offerHandle(o.ID, section, size), parts...)
			x.moved = moved
			o.sections[section], e.offers[x.Handle.Serial] = x, x
		}
	}
	list(Head, headSize, head...)
	list(Data, len(data), data)
	return o
}

func (o *Offer) first() *Export {
	if x := o.sections[Head]; x != nil {
		return x
	}
	return o.sections[Data]
}

// Close returns once neither the peer nor the device can touch the payload, and reports whether that is so. Once ctx
// has ended, a peer that is slow to let go may lose its link. The caller polls the link meanwhile.
func (o *Offer) Close(ctx context.Context) (revoked bool) {
	e := o.endpoint
	if e == nil {
		return true
	}
	e.mu.Lock()
	o.recallLocked()
	e.unlockAndPost()
	revoked = true
	for x := range o.exports {
		if polled := e.conn.Link(); !x.await(polled, ctx) {
			x.recall(cancelGrace)
			x.await(polled, nil)
		}
		revoked = revoked && x.revoked()
	}
	*o = Offer{}
	return revoked
}

// Withdraw is a Close that neither waits nor posts: what it has to tell the peer goes with the Conn's next pump. It
// calls done, which must not block, once nothing can touch the payload. A Buffer that stays exposed is refused from
// then on.
func (o *Offer) Withdraw(done func()) {
	o.endpoint.mu.Lock()
	o.recallLocked()
	o.endpoint.mu.Unlock()
	first, data := o.first(), o.sections[Data]
	*o = Offer{}
	if data == nil || data == first {
		first.whenUnused(done)
	} else {
		first.whenUnused(func() { data.whenUnused(done) })
	}
}

func (o *Offer) exports(yield func(*Export) bool) {
	for _, x := range o.sections {
		if x != nil && !yield(x) {
			return
		}
	}
}

// recallLocked starts to revoke all keys, and has no more made. It runs under the endpoint's lock.
func (o *Offer) recallLocked() {
	e := o.endpoint
	for x := range o.exports {
		delete(e.offers, x.Handle.Serial)
		x.startClosing(func(k *issuedKey) { k.recallLocked(max(RecallGrace, e.cfg.PeerTimeout)) })
	}
}

// Pull fills into from a section of the peer's offer, and tells moved of its progress. After [ErrNoKey] the first
// done bytes are there. When it returns nothing touches into, unless the error is [region.ErrExposed].
func (e *Endpoint) Pull(ctx context.Context, offer uint32, section int, into []byte, moved func(n int)) (done int, err error) {
	if e == nil {
		return 0, ErrNoKey
	}
	whole := Part{Handle: offerHandle(offer, section, len(into)), Data: into, Buffer: region.BufferOf(into)}
	if len(into) > offerSegment {
		return e.pullSegments(ctx, whole, moved)
	}
	if err := e.pullSegment(ctx, whole, moved); err != nil {
		return 0, err
	}
	return len(into), nil
}

func (e *Endpoint) pullSegments(ctx context.Context, whole Part, moved func(n int)) (done int, err error) {
	var (
		mu      sync.Mutex
		next    int
		helpers sync.WaitGroup
	)
	done = len(whole.Data)
	pull := func() {
		mu.Lock()
		defer mu.Unlock()
		for err == nil && next < len(whole.Data) {
			at, part := next, whole
			part.Offset, part.Data = int64(at), whole.Data[at:min(at+offerSegment, len(whole.Data))]
			next += len(part.Data)
			mu.Unlock()
			failure := e.pullSegment(ctx, part, moved)
			mu.Lock()
			if failure != nil {
				done, err = min(done, at), worse(err, failure)
			}
		}
	}
	for range pullers - 1 {
		helpers.Go(pull)
	}
	pull()
	helpers.Wait()
	return done, err
}

func (e *Endpoint) pullSegment(ctx context.Context, part Part, moved func(n int)) error {
	if l := e.conn.Link(); l == nil || pins(l) {
		if err := e.awaitTurn(ctx); err != nil {
			return err
		}
		defer func() { <-e.pulling }()
	}
	err := e.moveWithRetries(ctx, []Part{part}, false, moved)
	if err == nil {
		moved(len(part.Data))
	} else if _, denied := errors.AsType[*DeniedError](err); denied { // its sender has given up, and says so in a frame
		err = ErrNoKey
	}
	return err
}

// awaitTurn counts one more segment as being pulled. It asks for ctx's channel, which allocates, only if it must wait.
func (e *Endpoint) awaitTurn(ctx context.Context) error {
	select {
	case e.pulling <- struct{}{}:
		return nil
	default:
	}
	select {
	case e.pulling <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// worse returns the error that says more of the memory's state.
func worse(a, b error) error {
	if a == nil || errors.Is(a, ErrNoKey) {
		return b
	}
	if errors.Is(b, ErrNoKey) {
		return a
	}
	return errors.Join(a, b)
}
