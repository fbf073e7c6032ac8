package rpcrdma

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/internal/rpcwire"
	"github.com/goxprt/xprt/verbs"
)

// fenceLimit is how long a caller whose context has ended waits for its windows to be invalidated,
// before it takes the link down to the same effect.
const fenceLimit = time.Second

var errFence = errors.New("a call's memory could not be fenced in any other way")

// Chunks are the memory that one sending of one call opens to the server: up to a Read, a Write and
// a Reply chunk, each a part of a Buffer or else a bounce block. Each has a window, or on devices
// without them a registration of its own. One goroutine at a time owns them, but the link's
// handler queues their invalidates with the answer. They are the call's [rpcwire.Loan].
type Chunks struct {
	chunkSet
	state  atomic.Uint32 // a windowState
	signal link.Signal   // may be notified late, in the next use
}

type chunkSet struct {
	ch    *ClientChannel
	arena *region.Arena // held until Free

	n        int
	claims   [3]region.Claim
	borrowed [3]bool // a part of a Buffer
	windows  [3]*region.Window
	binds    [3]verbs.Bind

	into, reply []byte // the Write and Reply chunks

	header   codec.RDMAHeader // names the chunks; its lists are in the arrays below
	reads    [1]codec.ReadSegment
	writes   [1]codec.Chunk
	segments [2]codec.Segment

	fenced bool
}

var freeChunks = sync.Pool{New: func() any { return new(Chunks) }}

func newChunks(ch *ClientChannel, arena *region.Arena) *Chunks {
	c := freeChunks.Get().(*Chunks)
	c.ch, c.arena = ch, arena
	return c
}

// Direct reports whether the server can reach the caller's own memory.
func (c *Chunks) Direct() bool { return c.borrowed != [3]bool{} }

// borrow adds a chunk on p, which lies in b.
func (c *Chunks) borrow(b *region.Buffer, p []byte, access verbs.Access) {
	c.borrowed[c.n] = true
	c.add(&b.Block, p, access)
}

// bounce adds a chunk of size bytes on a block of the arena's.
func (c *Chunks) bounce(size int, access verbs.Access) ([]byte, error) {
	b, err := c.arena.Get(size, c.ch.session.Serial())
	if err != nil {
		return nil, err
	}
	c.add(b, b.Bytes()[:size], access)
	return b.Bytes()[:size], nil
}

func (c *Chunks) add(b *region.Block, span []byte, access verbs.Access) {
	c.claims[c.n], c.binds[c.n].Access = region.Claim{Block: b, Span: span}, access
	if !c.arena.HasWindows() {
		c.claims[c.n].Remote = access
	}
	c.n++
}

// open registers the chunks and chooses their keys.
func (c *Chunks) open(ctx context.Context) error {
	err := c.ch.pin(ctx, c.arena, c.claims[:c.n])
	if err != nil || !c.arena.HasWindows() {
		return err
	}
	for i := range c.n {
		w, err := c.arena.TakeWindow(c.ch.session.Serial())
		if err != nil {
			return fmt.Errorf("allocate a memory window: %w", err)
		}
		c.windows[i] = w
	}
	return nil
}

// segment names chunk i to the server.
func (c *Chunks) segment(i int) codec.Segment {
	claim := &c.claims[i]
	return codec.Segment{Handle: remoteKey(claim, c.windows[i]), Length: uint32(len(claim.Span)), Offset: claim.RemoteAddr()}
}

// read completes an answer from its header, which it checks against the chunks. c is nil if none
// were offered.
func (c *Chunks) read(a *rpcwire.Answer, h *codec.RDMAHeader) error {
	if h.Proc == codec.ProcError || h.Proc == codec.ProcOutcome {
		a.Faulty, a.Fault, a.Detail = true, h.Fault, h.Detail
		return nil
	}
	var into, long []byte
	if c != nil {
		into, long = c.into, c.reply
	}
	var written int64
	if len(h.Writes) > 0 {
		written = h.Writes[0].Size()
	}
	switch {
	case len(h.Reads) > 0 || len(h.Writes) > 1:
		return rpcwire.ProtocolError("a reply has chunks that were not offered")
	case written > int64(len(into)) || h.Reply.Size() > int64(len(long)):
		return rpcwire.ProtocolError("a reply has more in a chunk than was offered")
	case h.Proc == codec.ProcNoMsg:
		a.Message = long[:h.Reply.Size()]
	}
	a.Data = into[:written]
	return nil
}

func (c *Chunks) bindLocked() {
	for i, w := range c.windows[:c.n] {
		if w != nil {
			c.ch.bindLocked(w, &c.claims[i], &c.binds[i])
			c.state.Store(bound)
		}
	}
}

// Revoke cuts the server off from the caller's own memory. Bounce blocks may stay open until Free, so
// that it need not wait for a drain or beyond the end of ctx. The caller holds no lock.
func (c *Chunks) Revoke(ctx context.Context) {
	switch {
	case c.state.Load() == bound:
		c.invalidate()
	case !c.arena.HasWindows() && c.outlivedChannel():
		// The queue pair may work for a moment longer, and a key that is freed may be given out again.
		c.state.Store(flushed)
	}
	if c.state.Load() == revoking {
		c.awaitInvalidates(ctx)
	}
	if c.Direct() || c.unreachable() {
		c.finishRevoking()
	}
}

// RevokeUnanswered is Revoke for a call that the server may still be working on. Its keys must not come to
// mean another call's memory, so Free must wait for the answer or the link's end. Bounce blocks stay
// open until then. A registration's key is the device's to reuse, so the link goes with it.
func (c *Chunks) RevokeUnanswered(ctx context.Context) {
	if !c.Direct() {
		return
	}
	if !c.arena.HasWindows() {
		c.dropLink()
	}
	c.Revoke(ctx)
}

func (c *Chunks) outlivedChannel() bool {
	c.ch.mu.Lock()
	defer c.ch.mu.Unlock()
	return c.ch.state == closed
}

func (c *Chunks) dropLink() {
	c.ch.link.Fail(errFence)
	<-c.ch.link.Done()
}

// unreachable reports whether no window is bound.
func (c *Chunks) unreachable() bool {
	state := c.state.Load()
	return state == unbound || state == revoked
}

func (c *Chunks) invalidate() {
	ch := c.ch
	ch.mu.Lock()
	defer ch.mu.Unlock()
	if ch.state == closed {
		c.state.Store(flushed)
		return
	}
	c.invalidateLocked()
	ch.PumpLocked()
}

// invalidateLocked queues the invalidates of any bound windows. c may be nil.
func (c *Chunks) invalidateLocked() {
	if c == nil || c.state.Load() != bound {
		return
	}
	ch := c.ch
	c.state.Store(revoking)
	for _, w := range c.windows[:c.n-1] {
		ch.invalidateLocked(w, nil)
	}
	ch.invalidateLocked(c.windows[c.n-1], c)
	ch.revoking = true
}

// Completed implements [sendctx.Completer] for the last invalidate.
func (c *Chunks) Completed(err error) {
	c.state.Store(afterInvalidate(err))
	c.signal.Notify()
}

// awaitInvalidates also returns at the end of the link, which may never post them.
func (c *Chunks) awaitInvalidates(ctx context.Context) {
	var late atomic.Bool
	if ctx.Done() != nil {
		defer context.AfterFunc(ctx, func() {
			late.Store(true)
			c.signal.Notify()
		})()
	}
	l := c.ch.link
	var limit *time.Timer
	for {
		c.signal.Reset()
		switch {
		case c.state.Load() != revoking, late.Load() && !c.Direct():
			return
		case late.Load() && limit == nil:
			limit = time.AfterFunc(fenceLimit, func() { l.Fail(errFence) })
			defer limit.Stop()
		}
		if !c.signal.Wait(l, l.Done()) {
			return
		}
	}
}

// finishRevoking makes the revocation final, and unpins. If a window is still bound, the link has failed.
func (c *Chunks) finishRevoking() {
	if !c.unreachable() {
		<-c.ch.link.Done()
		for i, w := range c.windows[:c.n] {
			c.windows[i] = nil
			if w != nil {
				c.claims[i].Block.Discard(w)
			}
		}
	}
	if !c.arena.Unpin(c.claims[:c.n]) {
		c.dropLink()
	}
	c.fenced = true
}

// Free gives up the windows and the bounce blocks, once the server has no more use for their keys
// and nothing more is to be read from them. The caller holds no lock.
func (c *Chunks) Free() {
	if c.fenced {
		c.release()
		return
	}
	go func() {
		c.Revoke(context.Background())
		if !c.fenced {
			c.finishRevoking()
		}
		c.release()
	}()
}

func (c *Chunks) release() {
	for i, w := range c.windows[:c.n] {
		if w != nil {
			w.Release()
		}
		if !c.borrowed[i] {
			c.claims[i].Block.Release()
		}
	}
	c.ch.memory.Release()
	if !c.unreachable() { // the ring of a link that could not be torn down may yet call Completed
		return
	}
	c.chunkSet = chunkSet{}
	c.state.Store(unbound)
	freeChunks.Put(c)
}
