package bulk

import (
	"cmp"
	"context"
	"errors"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/fifo"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/sendctx"
	"github.com/goxprt/xprt/verbs"
)

const (
	// maxRequest is the most in one Read or Write. Each that completes shows that the link is alive.
	maxRequest = 256 << 10
	// maxLosses is how many links may fail under one transfer. It then goes as frames, which keep what has arrived.
	maxLosses = 4
)

var (
	errLinkLost = errors.New("the link was lost")
	errTakeBack = errors.New("a transfer was given up, and only the link's end takes its memory back from the device")
)

// A Part is one range of a transfer. It is not empty, and lies within one segment.
type Part struct {
	Handle codec.Handle
	Offset int64
	Data   []byte
	Buffer *region.Buffer // that holds Data, or nil
	Range  int            // which of the user's ranges it belongs to, for a DeniedError
}

func (p *Part) name() codec.KeyName {
	return codec.KeyName{Handle: p.Handle, Segment: uint32(p.Offset / segmentSize(p.Handle))}
}

// A DeniedError is the peer's answer to one part of a transfer.
type DeniedError struct {
	Range  int
	Status codec.ExportStatus
}

// Error implements error.
func (*DeniedError) Error() string { return "the peer denied the access" }

// A transfer is the RDMA Reads or Writes of some parts on one link. Its user's goroutine takes it from step to step.
type transfer struct {
	ch      *channel
	signal  link.Signal
	write   bool
	losses  int   // how many links were lost under earlier tries
	own     []pin // for each part; the zero pin if it goes through bounce
	bounce  pin   // has those parts, and the target of the Read that follows Writes
	inPlace bool  // the device reaches the user's own memory

	// Guarded by the endpoint's mu.
	entry, turn       fifo.Node[*transfer] // among the endpoint's, and the channel's toPost
	keys              []*heldKey           // for each part
	wrs               []verbs.SendWR
	posted, completed int
	failed            bool
	moved             func(n int) // is told of a pull's progress, until its user leaves
	began             time.Time   // when the first request was posted
	crossed           int         // bytes since then, with those that were ahead of it
}

var freeTransfers = sync.Pool{New: func() any { return new(transfer) }}

// Move reads or writes the parts, through link failures. It fails with [ErrNoKey], a [*DeniedError], ctx's error or
// [net.ErrClosed]. When it returns nothing touches their memory, unless the error matches [region.ErrExposed]. After
// Writes, nil means that they have landed. e may be nil.
func (e *Endpoint) Move(ctx context.Context, parts []Part, write bool) error {
	if e == nil {
		return ErrNoKey
	}
	return e.moveWithRetries(ctx, parts, write, nil)
}

func (e *Endpoint) moveWithRetries(ctx context.Context, parts []Part, write bool, moved func(n int)) error {
	for losses := 0; ; losses++ {
		t := freeTransfers.Get().(*transfer)
		t.write, t.losses, t.moved = write, losses, moved
		if err := e.move(ctx, t, parts); !errors.Is(err, errLinkLost) {
			return err
		}
	}
}

func (e *Endpoint) move(ctx context.Context, t *transfer, parts []Part) error {
	e.mu.Lock()
	e.transfers.Push(&t.entry, t)
	err := e.awaitLocked(ctx, t, func() bool { return e.current != nil })
	if err == nil {
		t.ch = e.current
		t.ch.waiting++
		err = t.runLocked(ctx, parts)
		if errors.Is(err, ErrNoKey) && t.write && t.losses > 0 {
			err = cmp.Or(t.awaitPeerLocked(ctx, parts[0].name()), err)
		}
		t.ch.waiting--
	}
	t.moved = nil
	if err != nil && t.busy() && (t.inPlace || errors.Is(err, errLinkLost)) && !t.takeBackLocked() && t.inPlace {
		err = errors.Join(region.ErrExposed, ctx.Err())
	}
	if t.busy() {
		e.mu.Unlock()
		go e.freeWhenComplete(t)
		return err
	}
	e.leaveLocked(t, err == nil)
	if err == nil && !t.write {
		t.eachBounced(parts, func(own, bounce []byte) { copy(own, bounce) })
	}
	t.free()
	return err
}

// runLocked gets the keys, pins the memory, posts the work requests and waits for them. It releases mu meanwhile.
func (t *transfer) runLocked(ctx context.Context, parts []Part) error {
	ch := t.ch
	if !ch.usable || t.losses >= maxLosses {
		return ErrNoKey
	}
	for i := range parts {
		k := ch.useLocked(parts[i].name(), t)
		if k == nil {
			return ErrNoKey
		}
		t.keys = append(t.keys, k)
	}
	ch.link.Note(link.Sent)
	unanswered := func(k *heldKey) bool { return !k.answered() }
	if err := ch.awaitLocked(ctx, t, func() bool { return !slices.ContainsFunc(t.keys, unanswered) }); err != nil {
		return err
	}
	for i, k := range t.keys {
		switch status := k.answer.Status; {
		case k.answer.Action == codec.KeyGive:
		case status == codec.ExportNoKey:
			return ErrNoKey
		default:
			return &DeniedError{Range: parts[i].Range, Status: status}
		}
	}

	ch.mu.Unlock()
	pinned := t.pin(parts) // not before the answers, which a peer could hold back
	ch.mu.Lock()
	if !pinned {
		return ErrNoKey
	}

	t.list(parts)
	ch.toPost.Push(&t.turn, t)
	ch.noteDueLocked()
	err := ch.awaitLocked(ctx, t, func() bool { return t.completed == len(t.wrs) && !t.failed })
	t.turn.Remove()
	if err == nil {
		ch.link.Note(link.Delivered)
	}
	return err
}

// awaitPeerLocked waits for any word from the peer on this link, which shows that it has left the earlier ones. A call that
// repeats their Writes may then take any Conn. It releases mu meanwhile.
func (t *transfer) awaitPeerLocked(ctx context.Context, name codec.KeyName) error {
	if k := t.ch.useLocked(name, t); k != nil { // else there are plenty of other requests
		t.keys = append(t.keys, k)
	}
	return t.ch.awaitLocked(ctx, t, func() bool { return t.ch.heard })
}

// pin finds registered memory for each part, and fills it for a write. It reports whether there was enough.
func (t *transfer) pin(parts []Part) bool {
	ch, bounced := t.ch, 0
	t.own = slices.Grow(t.own, len(parts))[:len(parts)]
	for i, part := range parts {
		if ch.reaches(part.Data, part.Buffer) && ch.pinOwn(&t.own[i], part.Data, part.Buffer, use{target: !t.write}) {
			t.inPlace = true
		} else {
			bounced += len(part.Data)
		}
	}
	if t.write {
		bounced++
	}
	if bounced > 0 && !ch.pinBounce(&t.bounce, bounced, use{target: true}) {
		return false
	}
	if t.write {
		t.eachBounced(parts, func(own, bounce []byte) { copy(bounce, own) })
	}
	return true
}

func (t *transfer) eachBounced(parts []Part, move func(own, bounce []byte)) {
	rest := t.bounce.Span
	for i, part := range parts {
		if t.own[i].arena == nil {
			move(part.Data, rest[:len(part.Data)])
			rest = rest[len(part.Data):]
		}
	}
}

// list makes the work requests. A Write may complete before its bytes have landed, as on iWARP, so a Read of the
// last byte follows.
func (t *transfer) list(parts []Part) {
	op, most, spare := verbs.OpRead, maxRequest, t.bounce.Span
	if t.write {
		op, most = verbs.OpWrite, min(most, t.ch.writeLimit)
	}
	var wr verbs.SendWR
	for i, part := range parts {
		from, buf := &t.own[i], part.Data
		if from.arena == nil {
			from, buf, spare = &t.bounce, spare[:len(buf)], spare[len(buf):]
		}
		key := &t.keys[i].answer
		start, _ := bounds(key.KeyName)
		wr = verbs.SendWR{Op: op, LKey: from.Slab().LKey(), RKey: key.RKey, RemoteAddr: key.Addr + uint64(part.Offset-start)}
		for wr.Buf = range slices.Chunk(buf, most) {
			t.wrs = append(t.wrs, wr)
			wr.RemoteAddr += uint64(len(wr.Buf))
		}
	}
	if t.write {
		t.wrs = append(t.wrs, verbs.SendWR{Op: verbs.OpRead, Buf: spare, LKey: t.bounce.Slab().LKey(), RKey: wr.RKey, RemoteAddr: wr.RemoteAddr - 1})
	}
}

// burstDueLocked reports whether to post. It holds back until half of the window is free, so that several requests
// go in one post.
func (ch *channel) burstDueLocked() bool { return ch.inFlight <= ch.window/2 && ch.mayPostLocked() }

func (ch *channel) mayPostLocked() bool {
	return ch.toPost.Len() > 0 && ch.inFlight < ch.window && (!ch.toPost.Peek().write || ch.inFlight < ch.writeLimit)
}

// addNextLocked adds a work request with a completion of its own. A later one does not show that a Read's data has
// arrived, nor on siw that a Write's source is free.
func (t *transfer) addNextLocked(batch *sendctx.Ring) {
	wr := t.wrs[t.posted]
	batch.Add(wr, t)
	if t.posted == 0 && (t.write || t.moved != nil) {
		t.began, t.crossed = time.Now(), t.ch.inFlight
	}
	t.ch.inFlight += len(wr.Buf)
	if t.posted++; t.posted == len(t.wrs) {
		t.turn.Remove()
	}
}

// Completed implements [sendctx.Completer].
func (t *transfer) Completed(err error) {
	ch := t.ch
	ch.mu.Lock()
	wr := t.wrs[t.completed]
	t.completed++
	t.failed = t.failed || err != nil
	ch.inFlight -= len(wr.Buf)
	if err == nil {
		ch.countLocked(len(wr.Buf), wr.Op == verbs.OpWrite)
		t.noteProgressLocked(len(wr.Buf))
	}
	if !t.busy() && !t.turn.Listed() {
		t.signal.Notify()
	}
	ch.noteDueLocked()
	ch.mu.Unlock()
	if err == nil && wr.Op == verbs.OpRead {
		ch.link.NoteRead()
	}
}

func (t *transfer) busy() bool { return t.completed < t.posted }

// awaitLocked waits until done, or until ctx, the endpoint or t's link has ended. It releases mu meanwhile.
func (e *Endpoint) awaitLocked(ctx context.Context, t *transfer, done func() bool) error {
	for {
		t.signal.Reset()
		switch {
		case e.closed:
			return net.ErrClosed
		case done():
			return nil
		case ctx.Err() != nil:
			return ctx.Err()
		case t.ch != nil && t.ch.lost:
			return errLinkLost
		}
		e.unlockAndPost()
		t.signal.Wait(e.conn.Link(), ctx)
		e.mu.Lock()
	}
}

// settleLocked waits for the posted work requests until cancel is done, and reports whether all have completed.
func (t *transfer) settleLocked(cancel link.Canceller) bool {
	for woken := true; woken && t.busy(); {
		t.signal.Reset()
		t.ch.mu.Unlock()
		woken = t.signal.Wait(t.ch.link, cancel)
		t.ch.mu.Lock()
	}
	return !t.busy()
}

// takeBackLocked gets the memory back from the device, and reports whether it has. It releases mu meanwhile.
func (t *transfer) takeBackLocked() bool {
	grace, cancel := context.WithTimeout(context.Background(), cancelGrace)
	defer cancel()
	if t.settleLocked(grace) {
		return true
	}
	t.ch.link.Fail(errTakeBack)
	if t.settleLocked(t.ch.link) {
		return true
	}
	for i := range t.own {
		if t.own[i].arena != nil {
			t.own[i].Block.Quarantine()
		}
	}
	return false
}

func (e *Endpoint) freeWhenComplete(t *transfer) {
	e.mu.Lock()
	t.settleLocked(nil)
	e.leaveLocked(t, false)
	t.free()
}

// leaveLocked gives up the keys, and unlocks. A pulled segment's key is returned with whatever is posted next: the
// next segment's request, the reply, or the frame that says that all has come.
func (e *Endpoint) leaveLocked(t *transfer, whole bool) {
	t.entry.Remove()
	for _, k := range t.keys {
		t.ch.doneLocked(k, t, whole)
	}
	if whole && isOffer(t.keys[0].answer.Handle) {
		e.mu.Unlock()
		return
	}
	e.unlockAndPost()
}

func (t *transfer) free() {
	for i := range t.own {
		t.ch.unpin(&t.own[i])
	}
	if t.ch != nil {
		t.ch.unpin(&t.bounce)
	}
	clear(t.keys)
	clear(t.wrs)
	t.own, t.keys, t.wrs = t.own[:0], t.keys[:0], t.wrs[:0]
	t.ch, t.inPlace, t.posted, t.completed, t.failed = nil, false, 0, 0, false
	freeTransfers.Put(t)
}
