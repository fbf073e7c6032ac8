package calls

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/bulk"
	"github.com/goxprt/xprt/internal/fifo"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/internal/wire"
)

// An outgoing is a call that this side makes.
type outgoing struct {
	exchange
	state     callState
	assigned  Assignment
	leftOn    *link.Link           // the link that there was when it was sent
	entry     fifo.Node[*outgoing] // in the queue for a credit, or among the unsent
	call      *wire.Call           // nil once its caller has left
	life      context.Context      // of its stream, once that is open
	deadline  time.Time
	prefix    []byte
	parts     [3][]byte
	replying  bool
	offeredIn *Trunk
	rest      unfetched // what is left to fetch of a reply that is on offer
	err       error     // the call's outcome, once it is fetching or finished
}

// A callState says where an outgoing call is.
type callState uint8

const (
	noCredit callState = iota // it waits for a credit
	queued                    // it has a credit, and waits for the connection
	sent                      // its first frame has left; it keeps the credit until the reply, even if it is given up
	fetching                  // it is sent, and its caller fetches the rest of the reply
	finished
)

var freeOutgoing = sync.Pool{New: func() any { return new(outgoing) }}

// RoundTrip implements [wire.Association].
func (g *Group) RoundTrip(ctx context.Context, call *wire.Call) error {
	o := freeOutgoing.Get().(*outgoing)
	o.init(ctx, call)
	if ctx.Err() == nil && call.Check(g.limit) == nil {
		o.makeOffer(g)
	}
	g.mu.Lock()
	o.submitLocked(g)
	o.awaitLocked(ctx, func() bool { return o.state == fetching })
	var failure error
	if o.state == fetching {
		failure = o.fetchReplyLocked(ctx)
	}
	err, free := o.err, o.state == finished
	if !free {
		err = cmp.Or(ctx.Err(), failure)
		o.giveUpLocked(err)
	}
	offer := o.offer
	o.offer, o.offeredIn, o.rest.head, o.rest.data = bulk.Offer{}, nil, nil, nil
	o.trunk.flushAndUnlock()
	if !offer.Close(ctx) || errors.Is(failure, region.ErrExposed) {
		err = errors.Join(region.ErrExposed, err)
	}
	if free {
		o.call, o.err, o.parts, o.trunk, o.assigned = nil, nil, [3][]byte{}, nil, Assignment{}
		freeOutgoing.Put(o)
	}
	return err
}

// Open implements [wire.Association].
func (g *Group) Open(ctx context.Context, call *wire.Call) (wire.Stream, error) {
	o := new(outgoing)
	o.init(ctx, call)
	st := newStream(&o.exchange)
	g.mu.Lock()
	if limit := g.creditLimit(streamClass); g.streams >= limit && !g.reapStreamsLocked() {
		g.mu.Unlock()
		return nil, fmt.Errorf("%w: the server allows %d for each client; close some, or raise its Config.MaxStreams",
			wire.ErrTooManyStreams, limit)
	}
	g.streams++
	o.submitLocked(g)
	wholly := func() bool { return o.state == sent && o.out.source == nil && !o.replying }
	o.awaitLocked(ctx, wholly)
	t := o.trunk
	defer t.flushAndUnlock()
	switch {
	case o.state == finished && !call.Sent:
		return nil, o.err
	case o.state != finished && !wholly():
		o.giveUpLocked(ctx.Err())
		return nil, ctx.Err()
	}
	o.call, o.parts, o.life = nil, [3][]byte{}, ctx
	context.AfterFunc(ctx, func() {
		t.mu.Lock()
		defer t.flushAndUnlock()
		o.giveUpLocked(ctx.Err())
		st.dropInputLocked()
	})
	return st, nil
}

// reapStreamsLocked gives up the streams whose contexts have ended, and reports whether there was one. Each would
// do that by itself in a moment, but its user may open the next one first.
func (g *Group) reapStreamsLocked() (found bool) {
	for _, t := range g.trunks {
		for _, o := range t.calls {
			if o.life != nil && !o.stream.ended && o.life.Err() != nil {
				o.giveUpLocked(o.life.Err())
				found = true
			}
		}
		t.wakeWorkerLocked()
	}
	return found
}

// volume returns how many bytes the call may move.
func (o *outgoing) volume() int {
	return len(o.call.Args) + len(o.call.Data) + max(len(o.call.Into), o.call.MaxResults)
}

// makeOffer offers a large call's payload for the peer to pull. Keys belong to a link, so it chooses the call's trunk
// now, before the call has a credit.
func (o *outgoing) makeOffer(g *Group) {
	if !bulk.Worth(max(len(o.prefix)+len(o.call.Args), len(o.call.Data))) {
		return
	}
	if o.assigned, _ = g.Choose(o.volume()); o.assigned.Trunk != nil { // else submitLocked has the error
		o.offeredIn = o.assigned.Trunk
		o.offer = o.offeredIn.bulk.Offer(o.parts[:2], o.call.Data, nil)
	}
}

// offerID returns 0 for a call that has had to leave the trunk of its offer.
func (o *outgoing) offerID() uint32 {
	if o.trunk != o.offeredIn {
		return 0
	}
	return o.offer.ID
}

func (o *outgoing) init(ctx context.Context, call *wire.Call) {
	o.level, o.call, o.replying = call.Level, call, false
	o.deadline, _ = ctx.Deadline()
	o.prefix = codec.AppendPrefix(o.prefix[:0], call.Credential, call.Metadata)
	o.parts = [3][]byte{o.prefix, call.Args, call.Data}
}

// awaitLocked returns when the call is finished, ctx has ended or enough holds. It releases mu meanwhile.
func (o *outgoing) awaitLocked(ctx context.Context, enough func() bool) {
	for waiting := true; waiting; {
		t := o.trunk
		o.pushLocked(ctx)
		if waiting = o.state != finished && !enough() && ctx.Err() == nil; waiting && o.trunk == t {
			t.waitLocked(ctx, &o.waiter)
		}
		if o.trunk != t { // others may have left their payloads there for this caller to write
			t.wakeWorkerLocked()
		}
	}
}

func (g *Group) creditLimit(class int) int {
	if class == streamClass {
		return int(min(g.peer.Streams, codec.MaxCount))
	}
	return int(g.peer.Credits)
}

func (o *outgoing) submitLocked(g *Group) {
	o.trunk, o.state = g.trunks[0], noCredit
	err := cmp.Or(g.refusalLocked(), o.call.Check(g.limit))
	if err == nil && o.call.NoWait && !slices.ContainsFunc(g.trunks, (*Trunk).usable) {
		err = wire.ErrAbsent
	}
	switch credits := &g.credits[o.class()]; {
	case err != nil:
		o.finishLocked(err)
	case credits.used < g.creditLimit(o.class()):
		credits.used++
		o.queueLocked()
	default:
		g.cfg.Counters.CreditStalls.Inc()
		credits.queue.Push(&o.entry, o)
	}
}

// queueLocked chooses the trunk for a call that has a credit.
func (o *outgoing) queueLocked() {
	from := o.trunk
	switch {
	case o.stream != nil:
		o.trunk = from.group.nextInTurnLocked()
	case o.offer.ID != 0 && o.offeredIn.usable() && o.state == noCredit:
		o.trunk = o.offeredIn
	default:
		o.assigned.doneLocked(false)
		o.assigned = from.group.chooseLocked(o.volume())
		o.trunk = o.assigned.Trunk
	}
	if o.trunk != from {
		from.wakeLocked(&o.waiter)
	}
	o.state = queued
	o.trunk.unsent.Push(&o.entry, o)
	o.sendLocked(outPayload{source: o, parts: o.parts[:], offered: o.offerID() != 0})
}

// moveUnsentLocked passes the calls that have not left to other trunks.
func (t *Trunk) moveUnsentLocked() {
	for range t.unsent.Len() { // a call comes back here if the others have just lost their links too
		t.unsent.Peek().queueLocked()
	}
}

// beginLocked implements [source]. From here on the call counts as sent.
func (o *outgoing) beginLocked(f *codec.CallFrame) (allowed int) {
	t, call := o.trunk, o.call
	for t.lastID++; t.calls[t.lastID] != nil; {
		t.lastID++
	}
	o.entry.Remove()
	o.id, o.state, call.Sent = t.lastID, sent, true
	t.calls[o.id], o.leftOn = o, t.carrier.link()
	if o.stream == nil {
		t.unanswered++
	}

	f.Kind, f.Level, f.Offer = codec.KindCall, uint8(o.level), o.offerID()
	f.Program, f.Version, f.Procedure = call.Program, call.Version, call.Procedure
	f.Prefix, f.Size, f.Data = uint32(len(o.prefix)), uint32(len(call.Args)), uint32(len(call.Data))
	if !o.deadline.IsZero() {
		f.Timeout = uint64(max(1, time.Until(o.deadline)))
	}
	if call.Data != nil {
		f.Flags |= codec.FlagHasData
	}
	if call.Into != nil {
		f.Flags |= codec.FlagTakesData
	}
	if o.stream != nil {
		f.Flags |= codec.FlagStream
	}
	switch head := o.out.size - len(call.Data); {
	case t.spendLocked(o.out.size):
		f.Flags |= codec.FlagEager
		return o.out.size
	case t.spendLocked(head):
		f.Flags |= codec.FlagEagerArgs
		return head
	}
	return 0
}

func (o *outgoing) sentLocked() {
	if o.stream != nil {
		o.trunk.wakeLocked(&o.waiter)
	}
}

// takeReplyLocked begins a reply, in place of any payload of the call that is in progress.
func (t *Trunk) takeReplyLocked(f *codec.CallFrame) (*exchange, error) {
	o := t.calls[f.ID]
	if o == nil {
		return nil, wire.Violation("no call waits for a reply with the ID %d", f.ID)
	}
	size := int64(f.Size) + int64(f.Data)
	switch {
	case size > int64(t.limit)+wire.PayloadSlack && size > wire.MaxText:
		return nil, wire.Violation("a reply of %d bytes is over the limit of %d", size, t.limit)
	case f.Status.Code == codec.Success && o.call != nil && o.call.Into == nil && f.Data > 0:
		return nil, wire.Violation("the reply to the call %d has a bulk result that was not asked for", f.ID)
	case f.Offer != 0 && (o.stream != nil || f.Status.Code != codec.Success):
		return nil, wire.Violation("the reply to the call %d cannot be on offer", f.ID)
	case o.replying && (o.call != nil || f.Status.Code != codec.StatusCancelled):
		return nil, wire.Violation("the call %d has a second reply", f.ID)
	}
	o.stopSendingLocked()
	if st := o.stream; st != nil {
		st.flowing = false
		st.dropNextLocked()
	}
	o.replying = true
	var results, data []byte
	switch call := o.call; {
	case f.Status.Code != codec.Success && (call != nil || o.stream != nil):
		results = make([]byte, f.Size)
		o.err = &wire.Failure{Status: f.Status, Text: results}
	case call != nil && o.stream == nil:
		results = slices.Grow(call.Results[:0], int(f.Size))[:f.Size]
		if data = call.Into; len(data) < int(f.Data) {
			data = make([]byte, f.Data)
		}
		data = data[:f.Data]
		call.Results, call.ResultData = results, data
	}
	o.expectLocked(o, results, data, nil)
	o.in.left, o.rest = int(size), unfetched{offer: f.Offer, data: data}
	switch {
	case f.Offer == 0:
	case bulk.Worth(int(f.Size)):
		o.in, o.rest.head = inPayload{sink: o}, results
	default:
		o.in.left, o.rest.at = int(f.Size), int(f.Size)
	}
	return &o.exchange, nil
}

// arrivedLocked is called when the part of the reply that needs no fetching has come.
func (o *outgoing) arrivedLocked() {
	switch {
	case o.rest.offer == 0:
		o.completeLocked()
	case o.call != nil:
		o.state = fetching
		o.trunk.wakeLocked(&o.waiter)
	} // else the cancellation is on its way, and has a reply of its own
}

// fetchReplyLocked finishes the call, unless it fails. It releases mu meanwhile.
func (o *outgoing) fetchReplyLocked(ctx context.Context) error {
	err := o.fetchLocked(ctx, o.rest)
	if err == nil && o.state == fetching {
		o.sendControlLocked(codec.KindFetched, 0)
		o.completeLocked()
	}
	return err
}

func (o *outgoing) completeLocked() {
	o.assigned.doneLocked(true)
	o.finishLocked(o.err)
	o.trunk.group.endIfFinishedLocked()
}

// unsendIfOnLocked takes back a call that was sent behind a refused resume. It never arrived, so it may go to another server.
func (o *outgoing) unsendIfOnLocked(refused *link.Link) {
	if refused != nil && o.leftOn == refused && o.call != nil {
		o.call.Sent = false
	}
}

// finishLocked ends the call, and passes its credit on.
func (o *outgoing) finishLocked(err error) {
	t, had := o.trunk, o.state
	o.state, o.err = finished, err
	o.assigned.doneLocked(false)
	o.entry.Remove()
	o.stopSendingLocked()
	o.stopReceivingLocked()
	t.wakeLocked(&o.waiter)
	o.endStreamLocked(err)
	if had >= sent {
		delete(t.calls, o.id)
		o.leftOn = nil
		if o.stream == nil {
			t.unanswered--
		}
	}
	switch credits := &t.group.credits[o.class()]; {
	case had == noCredit:
	case credits.queue.Len() == 0:
		credits.used--
	default:
		next := credits.queue.Pop()
		if next.queueLocked(); next.trunk != t {
			next.trunk.wakeWorkerLocked()
		}
	}
}

func (o *outgoing) endStreamLocked(err error) {
	if o.stream != nil && o.stream.endLocked(err) {
		o.trunk.group.streams--
	}
}

// giveUpLocked lets go of the caller's memory, and tells the peer if that knows of the call.
func (o *outgoing) giveUpLocked(cause error) {
	switch o.state {
	case finished:
	case sent, fetching:
		o.state = sent
		o.call, o.parts = nil, [3][]byte{}
		o.stopSendingLocked()
		o.in.discard()
		o.endStreamLocked(cause)
		cancel := codec.CallFrame{Kind: codec.KindCancel, ID: o.id}
		if errors.Is(cause, context.DeadlineExceeded) {
			cancel.Flags = codec.FlagExpired
		}
		o.trunk.sendControlLocked(cancel)
	default:
		o.finishLocked(cause)
	}
}

// withoutLink returns the error of an unsent call when the last link has gone, or nil if it waits.
func (o *outgoing) withoutLink() error {
	if o.call.NoWait {
		return wire.ErrAbsent
	}
	return nil
}

// failUnsentLocked ends the calls that have not left, and for which errorOf returns an error.
func (g *Group) failUnsentLocked(errorOf func(*outgoing) error) {
	fail := func(calls *fifo.List[*outgoing]) {
		for o := range calls.All {
			if err := errorOf(o); err != nil {
				o.finishLocked(err)
			}
		}
	}
	for class := range g.credits { // first, so that none of these takes a credit that is freed
		fail(&g.credits[class].queue)
	}
	for _, t := range g.trunks {
		fail(&t.unsent)
	}
}
