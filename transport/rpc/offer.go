package rpc

import (
	"context"
	"fmt"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/sendctx"
	"github.com/goxprt/xprt/verbs"
)

// fenceLimit is how long a caller whose context has ended waits for its windows to be invalidated,
// before it takes the link down to the same effect.
const fenceLimit = time.Second

// States of an offer.
const (
	offerPrivate  = iota // nothing is posted
	offerBound           // the binds are queued or posted
	offerRevoking        // and so are the invalidates
	offerRevoked         // they succeeded
	offerFlushed         // they did not: only the end of the link revokes the windows
)

// An offer is the memory that one sending of one call opens to the server: up to a Read, a Write
// and a Reply chunk, each a part of a Buffer or else a bounce block. Each has a window, or on
// devices without them a registration of its own. One goroutine at a time owns an offer.
type offer struct {
	client *Client
	link   *link.Link
	arena  *arena // held until free
	owner  uint64

	n       int
	claims  [3]claim
	lent    [3]bool // a part of a Buffer
	windows [3]*window
	binds   [3]verbs.Bind
	direct  bool // the server can reach the caller's own memory

	into, reply []byte // the Write and Reply chunks

	state  atomic.Uint32
	signal link.Signal
	fenced bool
}

// An op is a bind or an invalidate that waits to be posted.
type op struct {
	wr   verbs.SendWR
	done sendctx.Completer
}

// lend adds a chunk on the caller's own memory, if there is a Buffer that holds it.
func (o *offer) lend(b *Buffer, p []byte, access verbs.Access) bool {
	if b != nil {
		o.lent[o.n], o.direct = true, true
		o.add(&b.block, p, access)
	}
	return b != nil
}

// bounce adds a chunk of size bytes on a block of the arena's.
func (o *offer) bounce(size int, access verbs.Access) ([]byte, error) {
	b, err := o.arena.get(size, o.owner)
	if err != nil {
		return nil, err
	}
	o.add(b, b.mem[:size], access)
	return b.mem[:size], nil
}

func (o *offer) add(b *block, span []byte, access verbs.Access) {
	o.claims[o.n], o.binds[o.n].Access = claim{block: b, span: span}, access
	if !o.arena.dom.Attr.Windows {
		o.claims[o.n].remote = access
	}
	o.n++
}

// open registers the chunks and chooses their keys.
func (o *offer) open(ctx context.Context) error {
	if err := o.arena.pin(o.claims[:o.n], ctx.Done(), o.link.Done()); err != nil || !o.arena.dom.Attr.Windows {
		return err
	}
	for i := range o.n {
		w, err := o.arena.takeWindow()
		if err != nil {
			return fmt.Errorf("allocate a memory window: %w", err)
		}
		o.windows[i], o.binds[i].Window, o.binds[i].Region = w, w.Window, o.claims[i].slab.MR
	}
	return nil
}

// segment names chunk i to the server.
func (o *offer) segment(i int) codec.Segment {
	c := &o.claims[i]
	s := codec.Segment{
		Handle: c.slab.RKey(), Length: uint32(len(c.span)),
		Offset: c.slab.Addr() + uint64(address(c.span)-address(c.slab.Bytes())),
	}
	if w := o.windows[i]; w != nil {
		s.Handle = w.key
	}
	return s
}

// bindLocked queues the binds. The client is on the offer's link.
func (o *offer) bindLocked() {
	for i, w := range o.windows[:o.n] {
		if w != nil {
			c := &o.claims[i]
			o.client.ops.push(op{wr: verbs.SendWR{Op: verbs.OpBind, Buf: c.span, LKey: c.slab.LKey(), RKey: w.key, Bind: &o.binds[i]}})
			o.state.Store(offerBound)
		}
	}
}

// Completed implements [sendctx.Completer] for the last invalidate.
func (o *offer) Completed(err error) {
	if err == nil {
		o.state.Store(offerRevoked)
	} else {
		o.state.Store(offerFlushed)
	}
	o.signal.Notify()
}

// fence cuts the server off from the chunks. If all are bounce blocks it may leave that to free,
// rather than wait for a drain or beyond the end of ctx.
func (o *offer) fence(ctx context.Context) {
	if o.fenced {
		return
	}
	o.invalidate()
	if o.state.Load() == offerRevoking {
		o.await(ctx)
	}
	if state := o.state.Load(); o.direct || state == offerPrivate || state == offerRevoked {
		o.close()
	}
}

func (o *offer) invalidate() {
	if o.state.Load() != offerBound {
		return
	}
	c := o.client
	c.mu.Lock()
	defer c.unlock()
	if c.link != o.link {
		o.state.Store(offerFlushed)
		return
	}
	o.state.Store(offerRevoking)
	for i, w := range o.windows[:o.n] {
		next := op{wr: verbs.SendWR{Op: verbs.OpInvalidate, RKey: w.key}}
		if i == o.n-1 {
			next.done = o
		}
		c.ops.push(next)
	}
}

// await waits for the invalidates, which a failed link may never post.
func (o *offer) await(ctx context.Context) {
	var late atomic.Bool
	if ctx.Done() != nil {
		defer context.AfterFunc(ctx, func() {
			late.Store(true)
			o.signal.Notify()
		})()
	}
	var limit *time.Timer
	for {
		o.signal.Reset()
		switch {
		case o.state.Load() != offerRevoking, late.Load() && !o.direct:
			return
		case late.Load() && limit == nil:
			limit = time.AfterFunc(fenceLimit, func() { o.link.Fail(errFence) })
			defer limit.Stop()
		}
		if !o.signal.Wait(o.link, o.link.Done()) {
			return
		}
	}
}

// close makes the revocation final, and unpins. Unless the invalidates succeeded, the link has failed.
func (o *offer) close() {
	state := o.state.Load()
	sound := state == offerPrivate || state == offerRevoked
	if !sound {
		<-o.link.Done()
	}
	for i, w := range o.windows[:o.n] {
		if w == nil || sound {
			continue
		}
		if o.windows[i] = nil; link.CloseHard(w) != nil {
			o.claims[i].block.quarantine()
		}
	}
	if !o.arena.unpin(o.claims[:o.n], true) {
		o.link.Fail(errFence)
		<-o.link.Done()
	}
	o.fenced = true
}

// free gives up the windows and the bounce blocks, once the server has no more use for their keys
// and nothing more is to be read from them.
func (o *offer) free() {
	if !o.fenced {
		go func() {
			o.fence(context.Background())
			if !o.fenced {
				o.close()
			}
			o.free()
		}()
		return
	}
	for i, w := range o.windows[:o.n] {
		if w != nil {
			o.arena.putWindow(w)
		}
		if !o.lent[i] {
			o.claims[i].block.release()
		}
	}
	o.arena.dom.Release()
}
