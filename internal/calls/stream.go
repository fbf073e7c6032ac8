package calls

import (
	"cmp"
	"context"
	"errors"
	"io"
	"sync"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/bulk"
	"github.com/goxprt/xprt/internal/fifo"
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/internal/wire"
)

const (
	// streamWindow is how much of a stream may be unread before its next message waits.
	streamWindow = 256 << 10
	// messageCost is what any message counts beyond its bytes, so that empty ones are bounded too.
	messageCost = 160
)

var errSendClosed = errors.New("the stream's sending side is closed")

// A stream is the messages of one call, at either end. It implements [wire.Stream].
//
// A message that fits the allowance goes at once. Another is announced, and pulled or granted at once if the quota
// has room to spare, or else granted when Recv asks for it. So a stream that is not read holds up no other.
type stream struct {
	*exchange
	sending, receiving sync.Mutex // held throughout Send and Recv; they come before the trunk's lock

	// Guarded by the trunk's lock.
	ended bool
	err   error // why it has ended; nil after a clean end

	sender     waiter
	message    [1][]byte // the message being sent
	offerID    uint32    // its offer, or 0
	unsent     bool      // not all of it has left
	unconsumed int       // the cost of the sent messages that the peer has not reported as read
	sendClosed bool

	flowing    bool // messages may come, since all of the call has come and none of its reply
	receiver   waiter
	whole      fifo.Queue[message]
	next       message
	nextState  messageState
	stopPull   context.CancelFunc // cancels the pull of next
	unread     int                // the cost of the received messages that have not been reported as read
	unreported int                // the part of unread that has been read
	peerClosed bool
}

// A message is a received message, whole or on its way.
type message struct {
	data   []byte
	size   int
	paidBy payer
	copies int // how many more empty messages follow this empty one; they are charged nothing, so they must take no memory
}

// A payer says what a message's memory is charged to.
type payer uint8

const (
	byAllowance payer = iota
	byAccount         // the peer's account, as a small amount
	byReader          // the claim or the buffer of a Recv
)

type messageState uint8

const (
	none      messageState = iota
	announced              // it waits for Recv
	pulling
	coming
)

func (m *message) cost() int { return m.size + messageCost }

func (m *message) free() bool { return m.size == 0 && m.paidBy == byReader }

func newStream(x *exchange) *stream {
	x.stream = &stream{exchange: x, flowing: x.side != codec.FlagCallee}
	return x.stream
}

// Send implements [wire.Stream]. It returns once the connection has all of msg, or the peer has pulled it.
func (st *stream) Send(ctx context.Context, msg []byte) (err error) {
	t := st.trunk
	if len(msg) > t.limit {
		return wire.TooLarge("messages", int64(len(msg)), t.limit)
	}
	st.sending.Lock()
	defer st.sending.Unlock()
	var offer bulk.Offer
	defer func() {
		if !offer.Close(ctx) {
			err = errors.Join(region.ErrExposed, err)
		}
	}()
	t.mu.Lock()
	defer t.flushAndUnlock()
	for st.unconsumed >= streamWindow && st.sendErrorLocked(ctx) == nil {
		t.waitLocked(ctx, &st.sender)
	}
	if bulk.Worth(len(msg)) && st.sendErrorLocked(ctx) == nil {
		t.flushAndUnlock()
		offer = t.bulk.Offer(nil, msg, nil)
		t.mu.Lock()
	}
	if err := st.sendErrorLocked(ctx); err != nil {
		return err
	}
	st.unconsumed += len(msg) + messageCost
	st.message[0], st.offerID, st.unsent = msg, offer.ID, true
	st.sendLocked(outPayload{source: st, parts: st.message[:], offered: offer.ID != 0})
	for st.pushLocked(ctx); st.unsent && st.sendErrorLocked(ctx) == nil; st.pushLocked(ctx) {
		t.waitLocked(ctx, &st.sender)
	}
	if !st.unsent {
		return nil
	}
	st.dropOutputLocked()
	return st.sendErrorLocked(ctx)
}

func (st *stream) sendErrorLocked(ctx context.Context) error {
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case st.sendClosed:
		return errSendClosed
	case st.ended:
		return cmp.Or(st.err, io.EOF)
	}
	return nil
}

func (st *stream) beginLocked(f *codec.CallFrame) (allowed int) {
	f.Kind, f.Size, f.Offer = codec.KindMessage, uint32(st.out.size), st.offerID
	if f.Offer == 0 && st.trunk.spendLocked(st.out.size+messageCost) {
		f.Flags |= codec.FlagEager
		return st.out.size
	}
	return 0
}

func (st *stream) sentLocked() {
	st.message[0], st.unsent = nil, false
	st.trunk.wakeLocked(&st.sender)
}

func (st *stream) dropOutputLocked() {
	if st.out.source == source(st) {
		st.stopSendingLocked()
	}
	st.message[0] = nil
}

// CloseSend implements [wire.Stream]. A handler's messages end with its reply, so only a caller tells its peer.
func (st *stream) CloseSend() {
	t := st.trunk
	st.sending.Lock()
	defer st.sending.Unlock()
	t.mu.Lock()
	defer t.flushAndUnlock()
	if !st.sendClosed && !st.ended && !st.unsent && st.side != codec.FlagCallee {
		st.sendControlLocked(codec.KindCloseSend, 0)
	}
	st.sendClosed = true
}

// endLocked reports whether the stream has ended only now. Whole messages can still be read.
func (st *stream) endLocked(err error) bool {
	if st.ended {
		return false
	}
	st.ended, st.err = true, err
	st.dropOutputLocked()
	st.dropNextLocked()
	st.trunk.wakeLocked(&st.sender)
	st.trunk.wakeLocked(&st.receiver)
	return true
}

func (st *stream) takeControlLocked(f *codec.CallFrame) error {
	switch n := int(f.Count); {
	case f.Kind == codec.KindCloseSend && st.side == codec.FlagCallee && st.nextState == none:
		st.peerClosed = true
		st.trunk.wakeLocked(&st.receiver)
	case f.Kind == codec.KindPulled && st.out.source != source(st): // it has been given up
	case f.Kind == codec.KindPulled && st.out.offered && st.out.begun:
		st.stopSendingLocked()
		st.sentLocked()
	case f.Kind == codec.KindConsumed && n <= st.unconsumed:
		st.unconsumed -= n
		st.trunk.wakeLocked(&st.sender)
	default:
		return wire.Violation("a frame of kind %d is out of turn in the stream %d", f.Kind, f.ID)
	}
	return nil
}
