package calls

import (
	"context"
	"encoding/binary"
	"sync"
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/bulk"
	"github.com/goxprt/xprt/internal/fifo"
	"github.com/goxprt/xprt/internal/quota"
	"github.com/goxprt/xprt/internal/wire"
)

// An incoming is a call that the peer makes. It is the [wire.Body] of its own Incoming.
type incoming struct {
	wire.Incoming
	exchange
	state     serveState
	entry     fifo.Node[*incoming] // in the group's queue for a handler
	cancelled bool                 // its caller has given up
	shutDown  bool                 // it has a stream, and the server is shutting down

	prefix, head int      // the sizes of its credential and metadata; and of those with its Args
	offered      uint32   // the caller's offer, or 0
	eager        int      // bytes that came on the allowance
	allowed      int      // the eager bytes, and those that have been fetched
	memory       []byte   // for what is allowed, laid out as the handler sees it; the wire's until Load
	data         []byte   // after Load, the Data if that is apart and has come already
	parts        [][]byte // the reply's payload
	timer        handlerTimer
}

// A serveState says where an incoming call is.
type serveState uint8

const (
	arriving serveState = iota // its eager bytes have not all come
	held                       // the peer has too many running in its other trunks
	running                    // a worker runs it, or it waits for one
	answered                   // its reply is being sent
)

var freeIncoming = sync.Pool{New: func() any { return new(incoming) }}

func (t *Trunk) takeCallLocked(f *codec.CallFrame) (*exchange, error) {
	class, size := int(f.Level), int64(f.Size)+int64(f.Data)
	if f.Flags&codec.FlagStream != 0 {
		class = streamClass
	}
	limit := t.group.handlerLimit(class)
	switch {
	case t.cfg.Serve == nil, !t.group.dialer && t.phase == finishing, t.served[f.ID] != nil:
		return nil, wire.Violation("the call %d is out of turn", f.ID)
	case f.Level >= quota.Levels, f.Flags&codec.FlagHasData == 0 && f.Data > 0:
		return nil, wire.Violation("the call %d has a level or flags that cannot be", f.ID)
	case size > int64(t.limit):
		return nil, wire.Violation("a call of %d bytes is over the limit of %d", size, t.limit)
	case t.serving[class] >= limit:
		return nil, wire.Violation("it has more than its %d calls in progress", limit)
	}
	head, eager := int(f.Prefix+f.Size), 0
	if f.Flags&codec.FlagEager != 0 {
		eager = head + int(f.Data)
	} else if f.Flags&codec.FlagEagerArgs != 0 {
		eager = head
	}
	if err := t.chargeLocked(eager); err != nil {
		return nil, err
	}

	call := freeIncoming.Get().(*incoming)
	call.init(t, f)
	call.prefix, call.head, call.eager, call.allowed = int(f.Prefix), head, eager, eager
	if call.offered = f.Offer; call.stream != nil { // its caller waits until it has sent all
		call.offered = 0
	}
	t.served[f.ID] = call
	t.serving[class]++
	if eager == call.size() {
		call.memory = wire.GetBuffer(call.footprint())
		call.expectLocked(call, call.memory[:head], call.dataIn(call.memory), nil)
	} else {
		call.memory = wire.GetBuffer(eager)
		call.expectLocked(call, call.memory, nil, nil)
	}
	if t.phase != open {
		call.endForShutdownLocked()
	}
	return &call.exchange, nil
}

func (g *Group) handlerLimit(class int) int {
	if class == streamClass {
		return g.cfg.MaxStreams
	}
	return g.cfg.Credits
}

func (call *incoming) init(t *Trunk, f *codec.CallFrame) {
	call.trunk, call.id, call.side, call.level = t, f.ID, codec.FlagCallee, int(f.Level)
	call.state, call.cancelled, call.shutDown = arriving, false, false
	call.Header = wire.Header{
		Proc: wire.Proc{Program: f.Program, Version: f.Version, Procedure: f.Procedure}, XID: f.ID, Level: call.level,
		DataSize: wire.NoData, TakesData: f.Flags&codec.FlagTakesData != 0,
	}
	if f.Flags&codec.FlagHasData != 0 {
		call.DataSize = int(f.Data)
	}
	if f.Timeout != 0 {
		call.Deadline = time.Now().Add(time.Duration(min(f.Timeout, 1<<62)))
	}
	call.Body, call.Claim, call.Limit = call, t.account.Claim(call.level), t.limit
	if f.Flags&codec.FlagStream != 0 {
		call.Stream = newStream(&call.exchange)
	}
}

// size returns the length of the payload.
func (call *incoming) size() int { return call.head + max(0, call.DataSize) }

// footprint returns the length of the payload with its Data as an XDR opaque.
func (call *incoming) footprint() int {
	if call.DataSize == wire.NoData {
		return call.head
	}
	return call.head + 4 + call.DataSize + codec.Pad(call.DataSize)
}

// dataIn writes the length word and the padding of the Data to memory, and returns where that goes.
func (call *incoming) dataIn(memory []byte) []byte {
	if call.DataSize == wire.NoData {
		return nil
	}
	binary.BigEndian.PutUint32(memory[call.head:], uint32(call.DataSize))
	data := memory[call.head+4:]
	clear(data[call.DataSize:])
	return data[:call.DataSize:call.DataSize]
}

// arrivedLocked is called when the eager bytes have come.
func (call *incoming) arrivedLocked() {
	if call.stream != nil {
		call.stream.flowing = call.eager == call.size()
	}
	call.admitLocked()
}

// admitLocked has the call run, now or in its turn.
func (call *incoming) admitLocked() {
	g, class := call.trunk.group, call.class()
	if h := &g.handlers[class]; h.running < g.handlerLimit(class) {
		call.readyLocked()
	} else {
		call.state = held
		h.queue.Push(&call.entry, call)
	}
}

func (call *incoming) readyLocked() {
	t := call.trunk
	call.state = running
	t.group.handlers[call.class()].running++
	t.workers.ready.Push(call)
}

// releaseHandlerLocked counts the call's handler as ended, and starts the next call in the queue.
func (call *incoming) releaseHandlerLocked() {
	h := &call.trunk.group.handlers[call.class()]
	if h.running--; h.queue.Len() > 0 {
		next := h.queue.Pop()
		next.readyLocked()
		next.trunk.wakeWorkerLocked()
	}
}

// Load implements [wire.Body].
func (call *incoming) Load(ctx context.Context, apart bool) (err error) {
	if ctx.Err() != nil { // so the eager bytes may have been cut short
		return ctx.Err()
	}
	size, end := call.size(), call.footprint()
	if apart {
		size, end = call.head, call.head
	}
	if call.allowed < size {
		if err := call.loadRest(ctx, end); err != nil {
			return err
		}
	}
	memory := call.memory
	call.Give(memory)
	call.memory, call.Args = nil, memory[call.prefix:end:end]
	if apart && call.allowed == call.size() {
		call.data = memory[min(len(memory), call.head+4):][:call.DataSize:call.DataSize]
	}
	if call.Credential, call.Metadata, err = codec.ParsePrefix(memory[:call.prefix]); err != nil {
		return &wire.Failure{Status: codec.Status{Code: codec.GarbageArgs}, Text: []byte(err.Error())}
	}
	if len(call.Credential) > 0 {
		call.Flavor = codec.AuthSys
	}
	return nil
}

// loadRest moves the call to memory of the given size, and fetches what that lacks.
func (call *incoming) loadRest(ctx context.Context, size int) error {
	memory, err := call.Allocate(ctx, size)
	if err != nil {
		return err
	}
	have := copy(memory, call.memory)
	wire.PutBuffer(call.memory)
	call.memory = memory
	var data []byte
	if size > call.head {
		data = call.dataIn(memory)
	}
	return call.fetch(ctx, memory[have:call.head], data)
}

// LoadData implements [wire.Body].
func (call *incoming) LoadData(ctx context.Context, into []byte) (data []byte, err error) {
	switch come := call.allowed == call.size(); {
	case come && into == nil:
		return call.data, nil
	case come:
		copy(into, call.data)
		return into, nil
	case into == nil:
		if into, err = call.Allocate(ctx, call.DataSize); err != nil {
			return nil, err
		}
		call.Give(into)
	}
	return into[:call.DataSize:call.DataSize], call.fetch(ctx, nil, into)
}

// fetch returns when the next bytes of the payload have filled head and data.
func (call *incoming) fetch(ctx context.Context, head, data []byte) error {
	t := call.trunk
	r := unfetched{offer: call.offered, at: call.allowed, head: head, data: data, claim: &call.Claim}
	call.timer.end()
	defer call.timer.begin()
	defer call.Claim.Settle()
	t.mu.Lock()
	defer t.flushAndUnlock()
	call.allowed += len(head) + len(data)
	r.last = call.allowed == call.size()
	t.growLocked(call.size())
	return call.fetchLocked(ctx, r)
}

// offerReply offers a large reply for the caller to pull, once Serve has returned.
func (call *incoming) offerReply() {
	result := &call.Result
	if result.Status.Code == codec.Success && call.stream == nil && bulk.Worth(max(result.Size, len(result.Data))) {
		call.offer = call.trunk.bulk.Offer(result.Parts, result.Data, call.Claim.Moved)
	}
}

// answerLocked queues the reply, once Serve has returned.
func (call *incoming) answerLocked() {
	if call.state == running {
		call.releaseHandlerLocked()
	}
	call.state = answered
	call.entry.Remove()
	call.stopReceivingLocked()
	if st := call.stream; st != nil {
		st.endLocked(context.Canceled)
		st.dropInputLocked()
	}
	switch {
	case call.trunk.phase == ended:
		call.sentLocked()
		return
	case call.cancelled: // its results stay, since a device may be reading them
		call.sendLocked(outPayload{source: call})
		call.Claim.HoldUntilSent(0)
		return
	case call.shutDown && call.Result.Status.Code == codec.StatusCancelled:
		call.Fail(codec.Status{Code: codec.StatusWentAway}, "")
	}
	result := &call.Result
	call.parts = append(append(call.parts[:0], result.Parts...), result.Data)
	reply := outPayload{source: call, parts: call.parts, offered: call.offer.ID != 0}
	if size := result.Size + len(result.Data); size > codec.MaxPiece {
		reply.claim = &call.Claim
	}
	call.sendLocked(reply)
	call.Claim.HoldUntilSent(call.out.size)
}

// beginLocked implements [source]. A reply needs no grant: its caller has asked for it, and so has the room. Only what
// is on offer is held back, for the caller to pull.
func (call *incoming) beginLocked(f *codec.CallFrame) (allowed int) {
	result := &call.Result
	if f.Kind = codec.KindReply; call.cancelled {
		f.Status.Code = codec.StatusCancelled
		return 0
	}
	f.Status, f.Size, f.Data, f.Offer = result.Status, uint32(result.Size), uint32(len(result.Data)), call.offer.ID
	switch {
	case f.Offer == 0:
		return call.out.size
	case bulk.Worth(result.Size):
		return 0
	}
	return result.Size
}

func (t *Trunk) takeFetchedLocked(id uint32) error {
	call := t.served[id]
	if call == nil || call.state != answered || !call.out.offered || !call.out.begun {
		return wire.Violation("it has fetched a reply to the call %d, which is not on offer", id)
	}
	call.sentLocked()
	return nil
}

// sentLocked ends the call. A reply that was on offer is freed only when no device can read it any more.
func (call *incoming) sentLocked() {
	t := call.trunk
	delete(t.served, call.id)
	t.serving[call.class()]--
	t.refundLocked(call.eager)
	call.stopSendingLocked()
	if call.offer.ID == 0 {
		call.free()
		return
	}
	t.workers.running.Add(1)
	call.offer.Withdraw(func() {
		call.free()
		t.workers.running.Done()
	})
}

func (call *incoming) free() {
	call.Reset()
	wire.PutBuffer(call.memory)
	clear(call.parts)
	call.memory, call.data, call.timer = nil, nil, handlerTimer{}
	if call.stream == nil { // a stream may outlive its handler
		call.trunk = nil
		freeIncoming.Put(call)
	}
}

// cancelLocked is called when the caller has given up. No more of the call will come.
func (call *incoming) cancelLocked(expired bool) {
	if call.cancelled {
		return
	}
	call.cancelled = true
	// A deadline passes here a moment later by itself, and the handler should see it as one.
	if !expired || call.Deadline.IsZero() || call.state == arriving {
		call.Cancel()
	}
	switch call.state {
	case arriving:
		call.stopReceivingLocked()
		call.arrivedLocked()
	case held, answered:
		call.answerLocked()
	}
}

// endForShutdownLocked ends a stream, which might never end by itself, for a server that is shutting down.
func (call *incoming) endForShutdownLocked() {
	if call.stream != nil && call.state != answered {
		call.shutDown = true
		call.Cancel()
	}
}

// orphanLocked cancels the call when its trunk has ended.
func (call *incoming) orphanLocked() {
	call.Cancel()
	if call.state != running {
		call.answerLocked()
	}
}
