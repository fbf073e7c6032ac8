package rpcrdma

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/fifo"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/internal/rpcwire"
	"github.com/goxprt/xprt/sendctx"
	"github.com/goxprt/xprt/verbs"
)

// An access is the RDMA Reads or Writes of an [rpcwire.Access]. Its caller's goroutine takes it from step to
// step. A Write may complete before its bytes have landed, as on iWARP, so a Read of the last byte follows.
type access struct {
	transfer
	signal link.Signal
	ch     *ClientChannel
	arena  *region.Arena  // held until free
	claims []region.Claim // one for each part in a Buffer, and then the bounce block's if there is one
	bounce *region.Block  // has the other parts, and the target of the Read that follows Writes
	pinned bool
	direct bool       // the device reaches the caller's own memory
	keys   []*heldKey // for each part
	bytes  int
}

var accesses = sync.Pool{New: func() any { return new(access) }}

// AccessLocked implements [rpcwire.CallWire].
func (ch *ClientChannel) AccessLocked(ctx context.Context, asked *rpcwire.Access) error {
	if !ch.canRead {
		return rpcwire.ErrNoKey
	}
	a := accesses.Get().(*access)
	a.ch, a.mu, a.owner, a.bytes = ch, ch.mu, a, asked.Bytes
	ch.caller.FlushLocked() // this may wait for memory that queued calls hold
	ch.mu.Unlock()
	err := a.pin(ctx, asked)
	ch.mu.Lock()

	ch.accesses = append(ch.accesses, a)
	if err = a.runLocked(ctx, asked, err); a.outstanding > 0 {
		go a.freeWhenComplete()
		return err
	}
	a.leaveLocked()
	ch.mu.Unlock()
	if err == nil && !asked.Write {
		a.deliver(asked)
	}
	a.free()
	ch.mu.Lock()
	return err
}

// pin finds registered memory for each part, and fills it for a write.
func (a *access) pin(ctx context.Context, asked *rpcwire.Access) (err error) {
	if a.arena = a.ch.memory.Hold(); a.arena == nil {
		return region.ErrStopped
	}
	bounced := 0
	for _, part := range asked.Parts {
		switch {
		case part.Buffer == nil:
			bounced += len(part.Data)
		case asked.Write:
			a.claims = append(a.claims, region.Claim{Block: &part.Buffer.Block, Span: part.Data})
		default:
			a.claims = append(a.claims, a.arena.ReadTarget(&part.Buffer.Block, part.Data))
		}
	}
	a.direct = len(a.claims) > 0
	if asked.Write {
		bounced++
	}
	if bounced > 0 {
		if a.bounce, err = a.arena.Get(bounced, a.ch.session.Serial()); err != nil {
			return err
		}
		a.claims = append(a.claims, a.arena.ReadTarget(a.bounce, a.bounce.Bytes()[:bounced]))
	}
	if asked.Write {
		a.eachBounced(asked, func(own, bounce []byte) { copy(bounce, own) })
	}
	err = a.ch.pin(ctx, a.arena, a.claims)
	a.pinned = err == nil
	return err
}

// deliver copies what Reads have left in the bounce block.
func (a *access) deliver(asked *rpcwire.Access) {
	a.eachBounced(asked, func(own, bounce []byte) { copy(own, bounce) })
}

func (a *access) eachBounced(asked *rpcwire.Access, move func(own, bounce []byte)) {
	at := 0
	for _, part := range asked.Parts {
		if part.Buffer == nil {
			move(part.Data, a.bounce.Bytes()[at:][:len(part.Data)])
			at += len(part.Data)
		}
	}
}

// runLocked follows pin, whose result is pinErr. It releases the lock meanwhile.
func (a *access) runLocked(ctx context.Context, asked *rpcwire.Access, pinErr error) error {
	ch := a.ch
	switch {
	case isShortage(pinErr):
		return pinErr
	case pinErr != nil: // the device may be going
		return a.abortLocked(ctx, pinErr)
	}
	if err := a.awaitKeysLocked(ctx, asked); err != nil {
		return err
	}
	a.list(asked)
	ch.toPost.Push(a)
	err := a.awaitLocked(ctx, func() bool { return a.failed || a.outstanding == 0 && !a.unposted() })
	fifo.Remove(&ch.toPost, a)
	asked.Posted = a.posted > 0
	if err == nil && a.failed {
		err = a.abortLocked(ctx, sendctx.ErrFlushed)
	}
	switch {
	case err != nil && a.direct:
		a.fenceLocked()
	case err != nil:
	case asked.Write:
		ch.countSent(uint64(a.bytes))
	default:
		ch.countReceived(uint64(a.bytes))
	}
	if err == nil {
		ch.link.Note(link.Delivered)
	}
	return err
}

// abortLocked takes the link down, and waits until the caller will not choose it again.
func (a *access) abortLocked(ctx context.Context, cause error) error {
	a.ch.link.Fail(cause)
	return a.awaitLocked(ctx, func() bool { return false })
}

func (a *access) awaitKeysLocked(ctx context.Context, asked *rpcwire.Access) error {
	for _, part := range asked.Parts {
		k := a.ch.keys.use(part.Handle)
		if k == nil {
			return rpcwire.ErrNoKey
		}
		a.keys = append(a.keys, k)
	}
	a.ch.link.Note(link.Sent)
	answered := func() bool { return !slices.ContainsFunc(a.keys, func(k *heldKey) bool { return k.state == keyAsked }) }
	if err := a.awaitLocked(ctx, answered); err != nil {
		return err
	}
	for i, k := range a.keys {
		switch status := k.answer.Status; status {
		case codec.ExportOK:
		case codec.ExportNoKey:
			return rpcwire.ErrNoKey
		default:
			return &rpcwire.DeniedError{Range: asked.Parts[i].Range, Status: status}
		}
	}
	return nil
}

// list makes the work requests.
func (a *access) list(asked *rpcwire.Access) {
	op := verbs.OpRead
	if asked.Write {
		op = verbs.OpWrite
	}
	bounce := &a.claims[len(a.claims)-1]
	direct, spare := a.claims, bounce.Span
	for i, part := range asked.Parts {
		key := &a.keys[i].answer
		wr := verbs.SendWR{Op: op, RKey: key.Key, RemoteAddr: key.Addr + uint64(part.Offset)}
		if part.Buffer != nil {
			wr.Buf, wr.LKey, direct = part.Data, direct[0].Slab().LKey(), direct[1:]
		} else {
			wr.Buf, wr.LKey, spare = spare[:len(part.Data)], bounce.Slab().LKey(), spare[len(part.Data):]
		}
		a.wrs = append(a.wrs, wr)
	}
	if asked.Write {
		last := a.wrs[len(a.wrs)-1]
		a.wrs = append(a.wrs, verbs.SendWR{
			Op: verbs.OpRead, Buf: spare, LKey: bounce.Slab().LKey(),
			RKey: last.RKey, RemoteAddr: last.RemoteAddr + uint64(len(last.Buf)-1),
		})
	}
}

// awaitLocked waits until done, or ctx or the channel has ended. It releases the lock meanwhile.
func (a *access) awaitLocked(ctx context.Context, done func() bool) error {
	for {
		a.signal.Reset()
		switch {
		case done():
			return nil
		case a.ch.state == closed:
			return rpcwire.ErrWireEnded
		case ctx.Err() != nil:
			return ctx.Err()
		}
		a.ch.PumpLocked()
		a.waitLocked(ctx.Done())
	}
}

func (a *access) waitLocked(cancel <-chan struct{}) (woken bool) {
	a.mu.Unlock()
	defer a.mu.Lock()
	return a.signal.Wait(a.ch.link, cancel)
}

func (a *access) settledLocked() { a.signal.Notify() }

// settleLocked waits for the posted work requests until cancel is closed, and reports whether all have completed.
func (a *access) settleLocked(cancel <-chan struct{}) bool {
	for a.outstanding > 0 {
		a.signal.Reset()
		if !a.waitLocked(cancel) {
			break
		}
	}
	return a.outstanding == 0
}

// fenceLocked gets the caller's memory back from the device. Only the link's end takes a work request back.
func (a *access) fenceLocked() {
	grace, cancel := context.WithTimeout(context.Background(), rpcwire.CancelGrace)
	defer cancel()
	if a.settleLocked(grace.Done()) {
		return
	}
	a.ch.link.Fail(errFence)
	if a.settleLocked(a.ch.link.Done()) {
		return
	}
	for _, claim := range a.claims {
		claim.Block.Quarantine()
	}
}

func (a *access) freeWhenComplete() {
	a.mu.Lock()
	a.settleLocked(nil)
	a.leaveLocked()
	a.mu.Unlock()
	a.free()
}

// leaveLocked gives up the keys. It may release the lock meanwhile.
func (a *access) leaveLocked() {
	ch := a.ch
	ch.accesses = slices.DeleteFunc(ch.accesses, func(other *access) bool { return other == a })
	for _, k := range a.keys {
		ch.keys.done(k)
	}
	ch.PumpLocked()
}

func (a *access) free() {
	if a.pinned {
		a.arena.Unpin(a.claims)
	}
	a.bounce.Release()
	if a.arena != nil {
		a.ch.memory.Release()
	}
	a.reset()
	clear(a.claims)
	clear(a.keys)
	a.ch, a.arena, a.bounce, a.pinned, a.claims, a.keys = nil, nil, nil, false, a.claims[:0], a.keys[:0]
	accesses.Put(a)
}

func (ch *ClientChannel) wakeAccessesLocked() {
	for _, a := range ch.accesses {
		if len(a.wrs) == 0 || ch.state == closed {
			a.signal.Notify()
		}
	}
}

// addAccessLocked adds what fits of the first access in line.
func (ch *ClientChannel) addAccessLocked(batch *sendctx.Ring) {
	a := ch.toPost.Peek()
	a.addTo(batch)
	if !a.unposted() {
		ch.toPost.Pop()
	}
}

// pin registers a client's claims.
func (ch *ClientChannel) pin(ctx context.Context, arena *region.Arena, claims []region.Claim) error {
	err := arena.Pin(&ch.client.pinned, claims, ctx.Done(), ch.link.Done())
	if errors.Is(err, region.ErrGaveUp) {
		return fmt.Errorf("%w: %w", ctx.Err(), err)
	}
	return err
}
