package oncrdma

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/internal/wire"
	"github.com/goxprt/xprt/verbs"
)

// revokeTimeout is how long a caller whose context has ended waits for its windows to be invalidated, before it fails the
// link, which also makes them unusable.
const revokeTimeout = time.Second

var errRevoke = errors.New("a call's memory could not be closed to the server in any other way")

// chunks are the memory that one attempt opens to the server: up to a Read, a Write and a Reply chunk. Each has a
// window, or on a device without them a registration of its own. One goroutine at a time has them.
type chunks struct {
	channel            *clientChannel
	arena              *region.Arena // held until free
	areas              []region.Area // in the order of all
	all                []*chunk
	read, write, reply chunk
	state              chunkState
}

type chunkState uint8

const (
	unopened chunkState = iota // the server has no key
	opened
	revoked
)

// A chunk is part of a Buffer, or else of a bounce block.
type chunk struct {
	mem     []byte // nil if the call has no such chunk
	block   *region.Block
	inPlace bool // it is a Buffer's
	window  *region.Window
	bind    verbs.Bind
}

// newChunks returns nil if the link is gone.
func (ch *clientChannel) newChunks() *chunks {
	arena := ch.memory.Hold()
	if arena == nil {
		return nil
	}
	return &chunks{channel: ch, arena: arena}
}

// inPlace reports whether the server can reach the caller's own memory.
func (c *chunks) inPlace() bool { return c.read.inPlace || c.write.inPlace }

// gather finds the memory for the chunks of p.
func (c *chunks) gather(call *wire.Call, head []byte, p plan, data, into *region.Buffer) error {
	if p.long {
		data = nil
	}
	if err := c.add(&c.read, p.read, data, call.Data, verbs.AccessRemoteRead); err != nil {
		return err
	}
	if p.long {
		call.AppendArgs(append(c.read.mem[:0], head...))
	} else if !c.read.inPlace {
		copy(c.read.mem, call.Data)
	}
	if err := c.add(&c.write, p.write, into, call.Into, verbs.AccessRemoteWrite); err != nil {
		return err
	}
	return c.add(&c.reply, p.reply, nil, nil, verbs.AccessRemoteWrite)
}

// add makes k a chunk of size bytes, unless that is 0: on the caller's memory own if buffer holds that, and
// on a bounce block if buffer is nil.
func (c *chunks) add(k *chunk, size int, buffer *region.Buffer, own []byte, access verbs.Access) (err error) {
	switch {
	case size == 0:
		return nil
	case buffer != nil:
		k.block, k.mem, k.inPlace = &buffer.Block, own[:size], true
	default:
		if k.block, err = c.arena.Get(size, c.channel.client.session.Serial()); err != nil {
			return err
		}
		k.mem = k.block.Bytes()[:size]
	}
	k.bind.Access = access
	area := region.Area{Block: k.block, Span: k.mem, Apart: c.channel.link.Domain().Attr.LooseWindows}
	if !c.arena.HasWindows() {
		area.Remote = access
	}
	c.all, c.areas = append(c.all, k), append(c.areas, area)
	return nil
}

// open registers the chunks and chooses their keys.
func (c *chunks) open(ctx context.Context) error {
	client := c.channel.client
	err := c.arena.Pin(&client.pinned, c.areas, ctx.Done(), c.channel.link.Done())
	if errors.Is(err, region.ErrGaveUp) {
		return fmt.Errorf("%w: %w", ctx.Err(), err)
	} else if err != nil || !c.arena.HasWindows() {
		return err
	}
	for _, k := range c.all {
		if k.window, err = c.arena.TakeWindow(client.session.Serial()); err != nil {
			return fmt.Errorf("allocate a memory window: %w", err)
		}
	}
	return nil
}

// name lists the chunks in h.
func (c *chunks) name(h *codec.RDMAHeader, p plan) {
	for i, k := range c.all {
		s := codec.Segment{Handle: c.areas[i].Slab().RKey(), Length: uint32(len(k.mem)), Offset: c.areas[i].RemoteAddr()}
		if k.window != nil {
			s.Handle = k.window.Key
		}
		switch {
		case k == &c.reply:
			h.HasReply, h.Reply = true, codec.Chunk{s}
		case k == &c.write:
			h.Writes = []codec.Chunk{{s}}
		case p.long:
			h.Proc, h.Reads = codec.ProcNoMsg, []codec.ReadSegment{{Segment: s}}
		default:
			h.Reads = []codec.ReadSegment{{Position: uint32(p.front), Segment: s}}
		}
	}
}

// bindLocked queues the binds, which the call's message follows. c may be nil.
func (c *chunks) bindLocked() {
	if c == nil || c.channel.closed {
		return
	}
	c.state = opened
	for i, k := range c.all {
		if slab := c.areas[i].Slab(); k.window != nil {
			k.bind.Window, k.bind.Region = k.window.Window, slab.MR
			c.channel.queue.Push(request{wr: verbs.SendWR{Op: verbs.OpBind, Buf: k.mem, LKey: slab.LKey(), RKey: k.window.Key, Bind: &k.bind}})
		}
	}
}

// filled returns what an answer says that the server has put in the Write and the Reply chunk. c may be nil.
func (c *chunks) filled(h *codec.RDMAHeader) (bulk, long []byte, err error) {
	if c == nil {
		c = new(chunks)
	}
	var written codec.Chunk
	if len(h.Writes) > 0 {
		written = h.Writes[0]
	}
	if written.Size() > int64(len(c.write.mem)) || h.Reply.Size() > int64(len(c.reply.mem)) {
		return nil, nil, wire.Violation("a reply has more in a chunk than was offered")
	}
	return c.write.first(written.Size()), c.reply.first(h.Reply.Size()), nil
}

// first returns the part of the chunk that has been written.
func (k *chunk) first(n int64) []byte {
	if k.block != nil && !k.inPlace {
		k.block.Wrote(int(n))
	}
	return k.mem[:n]
}

// revokeUnanswered is revoke while the server may still use its keys. A window can be kept from other calls until the
// answer. But the device may give a registration's key out again at once, so without windows the link must end.
func (c *chunks) revokeUnanswered(ctx context.Context) {
	if !c.arena.HasWindows() {
		c.channel.link.Fail(errRevoke)
	}
	c.revoke(ctx)
}

// revoke cuts the server off from the memory, and unpins that. c may be nil.
func (c *chunks) revoke(ctx context.Context) {
	if c == nil || c.state == revoked {
		return
	}
	l := c.channel.link
	if c.state == opened && !c.invalidate(ctx) {
		l.Fail(errRevoke)
		<-l.Done() // until then the queue pair may work
		for _, k := range c.all {
			if k.window != nil {
				k.block.Discard(k.window)
				k.window = nil
			}
		}
	}
	if !c.arena.Unpin(c.areas) {
		l.Fail(errRevoke)
		<-l.Done()
	}
	c.state = revoked
}

// invalidate reports whether the keys are closed, or will be with their registrations. If not, only the link's end does that.
func (c *chunks) invalidate(ctx context.Context) bool {
	ch, done := c.channel, new(completion)
	ch.client.mu.Lock()
	if ch.closed || !c.arena.HasWindows() {
		defer ch.client.mu.Unlock()
		return !ch.closed && ch.link.Err() == nil
	}
	for _, k := range c.all {
		ch.postLocked(verbs.SendWR{Op: verbs.OpInvalidate, RKey: k.window.Key}, done)
	}
	ch.sender.PumpLocked()
	ch.client.mu.Unlock()

	if ctx.Done() != nil {
		defer context.AfterFunc(ctx, func() {
			time.AfterFunc(revokeTimeout, func() {
				if done.left.Load() > 0 {
					ch.link.Fail(errRevoke)
				}
			})
		})()
	}
	done.signal.Wait(ch.link, ch.link)
	return done.succeeded()
}

// free gives up the windows and the bounce blocks, once the server has no more use for their keys. c may be nil.
func (c *chunks) free() {
	if c == nil {
		return
	}
	c.revoke(context.Background())
	for _, k := range slices.Backward(c.all) { // so that the next call gets them in the same roles
		if k.window != nil {
			k.window.Release()
		}
		k.block.Release()
	}
	c.channel.memory.Release()
}
