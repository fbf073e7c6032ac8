// Package sendctx keeps the contexts of a send queue in a [Ring], with selective signalling, and
// lends rings large [Buffers].
//
// The package is a building block of package transport. Most programs need only that.
package sendctx

import (
	"context"
	"errors"
	"fmt"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/internal/epoch"
	"github.com/goxprt/xprt/verbs"
)

// ErrFlushed is what a [Completer] gets when its work request failed or never ran.
var ErrFlushed = errors.New("the link failed before the work request completed")

var errLedger = errors.New("the device completed a send that does not match what was posted")

// zeroCopySize is the size from which a Send or Write is always signalled. siw gives the pages of an unsignalled one to
// TCP without a copy, and they may still be unsent when a later request completes.
const zeroCopySize = 4 << 10

// A Completer is told, once, that the device no longer owns a work request's memory. It runs in
// the completion handler or in Reclaim, and must not block.
type Completer interface {
	Completed(err error)
}

// A Ring is the only poster on the send queue of one QP at a time. That queue needs room for the
// ring's depth and one sentinel. A ring's life is Open, any number of batches and Completes, Stop,
// Drain, then Reclaim once that QP is destroyed and its completions are gone.
//
// One producer at a time builds a batch between Begin and End, which are the gate's read section.
// One consumer at a time calls Complete. A queue completes in order, so a completion retires every
// context up to its own, and most sends need none. The device owns the contexts from tail up to
// posted; those from there to head are being built, or were refused.
//
// A Read, and a request with a Completer, is retired only by its own completion, and holds up the
// contexts behind it. Some devices report a Send while an earlier Read is still being filled.
type Ring struct {
	gate      epoch.Gate
	small     []byte // the small buffers, used in turn, so that a link can always send
	lkey      uint32
	smallSize int    // the size of one
	base      int    // how many there are, which is also the least depth
	large     *shard // nil if there are no large buffers
	contexts  []sendContext

	// Set by Open, before the gate opens.
	qp     verbs.QP
	epoch  uint32
	inline int

	// The producer's.
	head      uint64
	at        int    // head, modulo the depth
	quiet     int    // contexts since the last signalled one
	staged    []byte // by Stage
	nextSmall int    // the next small buffer
	// smallFreeAt holds, for each small buffer, the tail at which it becomes free. It is nil at the base depth, where a
	// free context implies a free small buffer.
	smallFreeAt []uint64
	rest        []byte // what the batch has not used of its last borrowed buffer
	restIn      int    // the context that holds that buffer
	starved     bool   // the batch has gone without a borrowed buffer
	wrs         []verbs.SendWR
	lent        bool // the batch holds a borrowed buffer
	refused     bool // a post failed; what follows it must not be sent

	reached uint64 // just past the latest context that has completed; only the consumer uses it

	posted   atomic.Uint64
	awaited  atomic.Uint64 // just past the last signalled context posted
	tail     atomic.Uint64
	held     atomic.Int32 // borrowed buffers
	sentinel atomic.Bool  // posted and not completed
}

// A sendContext is what the ring keeps of one work request until it is retired.
type sendContext struct {
	buf     *Buffer
	done    Completer
	outcome outcome
}

// An outcome is what is known of a context's work request.
type outcome uint8

const (
	implied outcome = iota // a later completion retires it
	awaited                // its own completion has not come
	succeeded
	failed
)

// New makes a ring of depth contexts that divide mem, registered under lkey, between them. The
// caller frees mem after the ring's last QP. Larger sends borrow from large, which may be nil.
func New(mem []byte, lkey uint32, depth int, large *Buffers) *Ring {
	r := &Ring{small: mem, lkey: lkey, smallSize: len(mem) / depth, base: depth, contexts: make([]sendContext, depth)}
	if large != nil {
		r.large = large.nextShard()
	}
	return r
}

// Open starts an epoch on qp.
func (r *Ring) Open(qp verbs.QP, epoch uint32) {
	r.qp, r.epoch, r.inline = qp, epoch, qp.MaxInline()
	r.head, r.at, r.quiet, r.refused, r.reached = 0, 0, 0, false, 0
	r.posted.Store(0)
	r.awaited.Store(0)
	r.tail.Store(0)
	r.sentinel.Store(false)
	r.gate.Reopen(epoch)
}

// Begin starts a batch, unless the epoch is over. A drain waits for the matching End, so do not
// wait for anything in between.
func (r *Ring) Begin(epoch uint32) bool {
	if !r.gate.Enter(epoch) {
		return false
	}
	if r.refused {
		r.gate.Exit()
		return false
	}
	r.rest, r.starved = nil, false
	return true
}

// InBatch reports whether a producer is between Begin and End. Anyone may call it.
func (r *Ring) InBatch() bool { return r.gate.Entered() }

// Room returns how many more work requests the batch can take. If that is less than half the
// base depth, a completion is on its way or in the batch.
func (r *Ring) Room() int {
	tail := r.tail.Load()
	if r.smallFreeAt != nil && r.smallFreeAt[r.nextSmall] > tail {
		return 0
	}
	return len(r.contexts) - int(r.head-tail)
}

// Depth returns how many contexts the ring has, and how many of them are in use.
func (r *Ring) Depth() (depth, used int) { return len(r.contexts), int(r.head - r.tail.Load()) }

// Resize changes the depth, to no less than that of New or than the contexts in use. The send queue must have room.
// The contexts that it adds have no small buffers. It must not overlap Complete or the building of a batch, and a
// return to the base depth must not overlap End either.
func (r *Ring) Resize(depth int) {
	contexts := make([]sendContext, depth)
	for n := r.tail.Load(); n < r.head; n++ {
		contexts[n%uint64(depth)] = r.contexts[n%uint64(len(r.contexts))]
	}
	r.contexts, r.at = contexts, int(r.head%uint64(depth))
	switch {
	case depth == r.base:
		r.smallFreeAt, r.wrs = nil, nil
	case r.smallFreeAt == nil:
		r.smallFreeAt = make([]uint64, r.base)
		for age := range min(uint64(r.base), r.head) { // as if every context had used a small buffer
			r.smallFreeAt[(r.nextSmall+r.base-1-int(age))%r.base] = r.head - age
		}
	}
}

// Starved reports whether the batch has gone without a large buffer.
func (r *Ring) Starved() bool { return r.starved }

// Stage returns the buffer for the next Send, which may be shorter than want, but not shorter than
// a small buffer. It returns nil if the caller should wait for a completion.
func (r *Ring) Stage(want int) []byte {
	if r.Room() == 0 {
		return nil
	}
	if want > r.smallSize && want <= len(r.rest) { // the buffer passes to its last user
		r.contexts[r.at].buf, r.contexts[r.restIn].buf = r.contexts[r.restIn].buf, nil
		r.staged = r.rest
		return r.staged
	}
	if want > r.smallSize && r.large != nil {
		// The more a ring holds, the more it must leave, so that a few dead peers cannot take all.
		held := int(r.held.Load())
		if b := r.large.get(held / 4); b != nil {
			r.held.Inc()
			r.contexts[r.at].buf, r.staged = b, b.mem
			return b.mem
		}
		r.starved = true
		r.large.pool.starved()
		if held > 0 {
			return nil
		}
	}
	r.staged = r.small[r.nextSmall*r.smallSize:][:r.smallSize]
	return r.staged
}

// Take takes a large buffer for the caller to fill at leisure, post with Add and keep for as long as it
// likes. It returns nil rather than leave the pool with fewer than spare.
// Anyone may call it, at any time.
func (r *Ring) Take(spare int) *Buffer {
	if r.large == nil {
		return nil
	}
	// If the shard can be refilled only by leaving another one short, the pool should grow. Otherwise the two shards
	// would keep taking buffers from each other.
	if s := r.large; int(s.count.Load()) <= spare && !s.pool.gather(s, spare+1, spare+1) {
		s.pool.starved()
	}
	return r.large.get(spare)
}

// Send adds a Send of the first n bytes of the buffer from Stage, which it must follow. With a
// Completer the Send is signalled.
func (r *Ring) Send(n int, done Completer) {
	r.wrs = append(r.wrs, verbs.SendWR{})
	wr := &r.wrs[len(r.wrs)-1]
	wr.Op, wr.Buf, wr.LKey = verbs.OpSend, r.staged[:n], r.lkey
	if b := r.contexts[r.at].buf; b != nil {
		wr.LKey, r.lent = b.lkey, true
		r.rest, r.restIn = r.staged[n:], r.at
	} else {
		r.useSmall()
	}
	if n <= r.inline {
		wr.Flags = verbs.SendInline
	}
	r.enter(wr, done)
}

func (r *Ring) useSmall() {
	if r.smallFreeAt != nil {
		r.smallFreeAt[r.nextSmall] = r.head + 1
	}
	if r.nextSmall++; r.nextSmall == r.base {
		r.nextSmall = 0
	}
}

// Add adds a work request on the caller's own memory; there must be Room. With a Completer it is
// signalled, as is any Read. Without one, its memory is free once a later request's Completer has run.
func (r *Ring) Add(wr verbs.SendWR, done Completer) {
	r.wrs = append(r.wrs, wr)
	r.enter(&r.wrs[len(r.wrs)-1], done)
}

// enter gives the batch's last work request the next context.
func (r *Ring) enter(wr *verbs.SendWR, done Completer) {
	if depth, used := r.Depth(); used == depth {
		panic("sendctx: Add to a full ring")
	}
	wr.ID = epoch.ID(epoch.Send, r.epoch, r.head)
	own := done != nil || wr.Op == verbs.OpRead
	if own {
		s := &r.contexts[r.at]
		s.done, s.outcome = done, awaited
	}
	r.head++
	r.at = r.after(r.at)
	r.quiet++
	// A queue full of unsignalled requests would never free a context.
	if own || r.quiet >= r.base/2 || len(wr.Buf) >= zeroCopySize && wr.Op != verbs.OpBind {
		wr.Flags |= verbs.SendSignaled
		r.quiet = 0
	}
}

func (r *Ring) after(at int) int {
	if at+1 == len(r.contexts) {
		return 0
	}
	return at + 1
}

// End posts the batch in one call and leaves the gate. After an error the link must be drained.
func (r *Ring) End() error {
	err := r.post()
	r.gate.Exit()
	return err
}

func (r *Ring) post() error {
	wrs := r.wrs
	if len(wrs) == 0 {
		return nil
	}
	if r.lent { // the completion returns the borrowed buffers, which an idle link must not keep
		wrs[len(wrs)-1].Flags |= verbs.SendSignaled
		r.quiet, r.lent = 0, false
	}
	r.wrs = r.wrs[:0]
	// Counted before the post, since the consumer may see a completion before it returns.
	first := r.head - uint64(len(wrs))
	r.posted.Store(r.head)
	n, err := r.qp.PostSend(wrs)
	for i := n; i > 0 && r.quiet < len(wrs); i-- { // with a longer unsignalled run, none of the batch is signalled
		if wrs[i-1].Flags&verbs.SendSignaled != 0 {
			r.awaited.Store(first + uint64(i))
			break
		}
	}
	if err != nil {
		r.posted.Store(first + uint64(n))
		r.refused = true
		return fmt.Errorf("post sends: %w", err)
	}
	return nil
}

// Complete handles a completion of the current epoch. The caller deals with a failed status.
func (r *Ring) Complete(wc *verbs.WC) error {
	kind, _, n := epoch.Split(wc.ID)
	if kind == epoch.SendSentinel {
		r.retire(r.posted.Load(), true)
		r.sentinel.Store(false)
		return nil
	}
	tail := r.tail.Load()
	n = tail + (n-tail)&epoch.IndexMask
	if n >= r.posted.Load() {
		if wc.Status == verbs.StatusFlushed {
			return nil // siw can flush a Read twice
		}
		return errLedger
	}
	s := &r.contexts[n%uint64(len(r.contexts))]
	s.outcome = succeeded
	if wc.Status != verbs.StatusOK {
		s.outcome = failed
	}
	r.reached = max(r.reached, n+1)
	r.retire(r.reached, false)
	return nil
}

// retire frees the contexts before end. It stops at one that awaits its own completion, unless over says that no more
// completions can come.
func (r *Ring) retire(end uint64, over bool) {
	n := r.tail.Load()
	for at := int(n % uint64(len(r.contexts))); n < end; n, at = n+1, r.after(at) {
		s := &r.contexts[at]
		if s.outcome == awaited && !over {
			break
		}
		if s.outcome == implied && s.buf == nil {
			continue
		}
		if s.buf != nil {
			s.buf.Return()
			r.held.Dec()
		}
		done, outcome := s.done, s.outcome
		*s = sendContext{}
		if done != nil {
			r.tail.Store(n + 1) // the Completer may want the room
			done.Completed(outcome.err())
		}
	}
	r.tail.Store(n)
}

func (o outcome) err() error {
	if o == succeeded {
		return nil
	}
	return ErrFlushed
}

// Stop refuses new batches and waits for one in progress. It fails only if ctx ends first; then it
// may be called again.
func (r *Ring) Stop(ctx context.Context) error { return r.gate.Close(ctx) }

// Drain does Stop and then posts the sentinel, which is therefore the last work request on the
// queue. Call it after moving the QP to the error state, so that the sentinel stays off the wire.
func (r *Ring) Drain(ctx context.Context) error {
	if err := r.Stop(ctx); err != nil {
		return err
	}
	r.sentinel.Store(true)
	wr := verbs.SendWR{
		ID: epoch.ID(epoch.SendSentinel, r.epoch, 0),
		Op: verbs.OpWrite, Flags: verbs.SendSignaled | verbs.SendSentinel,
	}
	if n, _ := r.qp.PostSend([]verbs.SendWR{wr}); n == 0 {
		r.sentinel.Store(false) // some devices refuse posts to a failed QP; the ledger decides
	}
	return nil
}

// Pending says what a drain still waits for: how many contexts up to the last signalled one, and
// whether the sentinel. Unsignalled sends after that may have succeeded, and then never complete.
func (r *Ring) Pending() (contexts int, sentinel bool) {
	return max(0, int(int64(r.awaited.Load()-r.tail.Load()))), r.sentinel.Load()
}

// Reclaim retires every context that is left, and returns to the base depth. The QP must be destroyed.
func (r *Ring) Reclaim() {
	r.retire(r.head, true)
	clear(r.wrs[:cap(r.wrs)]) // they point into callers' memory
	if len(r.contexts) > r.base {
		r.Resize(r.base)
	}
	r.qp, r.rest = nil, nil
}
