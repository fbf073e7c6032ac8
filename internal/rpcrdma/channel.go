package rpcrdma

import (
	"sync"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/fifo"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/internal/resume"
	"github.com/goxprt/xprt/internal/rpcwire"
	"github.com/goxprt/xprt/sendctx"
)

// A policy is what a channel does differently for each kind of peer. It runs under the lock.
type policy interface {
	// receive takes a message. An error ends the link.
	receive(msg []byte) error
	// due reports whether the policy has a work request of its own to post.
	due() bool
	// add adds that to a batch that has room.
	add(batch *sendctx.Ring)
	// tick is as in [link.Handler].
	tick(ping bool)
}

type channelState uint8

const (
	open     channelState = iota
	violated              // the peer broke the protocol, so nothing more is believed
	closed
)

// A channel is what the two ends have in common.
type channel struct {
	mu       *sync.Mutex
	session  *resume.Session // none of its methods that lock is called under mu
	link     *link.Link
	sender   *link.Sender
	memory   *region.Holder
	traffic  *rpcwire.Traffic // of all the session's channels
	carried  rpcwire.Traffic  // its own part of that
	state    channelState
	windows  fifo.Queue[windowRequest]
	canRead  bool      // the peer serves RDMA Reads
	backward bool      // it carries callbacks, beside another channel
	parts    *splitter // for a backward channel

	// At most one is set, on a link whose server shares its receives. A backward channel has them only
	// to count the client's messages: the forward one does the talking.
	borrower *borrower
	lender   *lender

	sendLimit, recvLimit int // the inline thresholds
	backed               int // calls that this side has receives for: the credit word of its messages
}

func newChannel(mu *sync.Mutex, traffic *rpcwire.Traffic, s *resume.Session, l *link.Link, peer resume.Peer, slots int) channel {
	sizes, shape := codec.ParseInlineSizes(peer.Params.Data), l.Shape()
	return channel{
		mu: mu, session: s, link: l, traffic: traffic, backed: min(grant(l.InitialCredits()), slots),
		sendLimit: min(shape.CellSize, sizes.Recv), recvLimit: min(shape.RecvSize, sizes.Send),
		canRead: peer.Params.InitiatorDepth > 0,
	}
}

// Link returns the link.
func (ch *channel) Link() *link.Link { return ch.link }

// Wait implements [rpcwire.Wire], by polling.
func (ch *channel) Wait(s *link.Signal, cancel <-chan struct{}) { s.Wait(ch.link, cancel) }

// Sleep implements [rpcwire.Wire].
func (ch *channel) Sleep(s *link.Signal, cancel <-chan struct{}) {
	ch.link.WhileArmed(func() { s.Wait(nil, cancel) })
}

// RequestTickLocked implements [rpcwire.ServeWire].
func (ch *channel) RequestTickLocked() { ch.link.RequestTick() }

// PumpLocked posts what is due. It releases the lock while it posts; what others queue meanwhile
// goes out in its next batch.
func (ch *channel) PumpLocked() { ch.sender.PumpLocked() }

func (ch *channel) receiveLocked(p policy, msg []byte) {
	if ch.state != open {
		return
	}
	ch.countReceived(uint64(len(msg)))
	var err error
	if ch.lender != nil && !codec.IsControl(msg) {
		err = ch.lender.take()
	}
	if err == nil && ch.backward {
		msg, err = ch.parts.receive(msg)
		if err == nil && msg == nil {
			return
		}
	}
	if err == nil {
		err = p.receive(msg)
	}
	if err != nil && ch.state == open {
		ch.state = violated
		ch.link.Fail(err)
	}
}

func (ch *channel) countSent(n uint64) {
	ch.traffic.Sent += n
	ch.carried.Sent += n
}

func (ch *channel) countReceived(n uint64) {
	ch.traffic.Received += n
	ch.carried.Received += n
}

// Traffic implements [resume.Channel].
func (ch *channel) Traffic() (sent, received uint64) {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	return ch.carried.Sent, ch.carried.Received
}

// creditWord returns that word of a message that is being sent.
func (ch *channel) creditWord() uint32 {
	if ch.lender != nil && !ch.backward {
		return ch.lender.grant()
	}
	return uint32(ch.backed)
}

// buffer returns the memory in which to put together the next message for send.
func (ch *channel) buffer(batch *sendctx.Ring) []byte {
	if ch.backward {
		return ch.parts.scratch[:0]
	}
	return batch.Stage(0)[:0]
}

// stage starts a message in the batch with a header that has only its fixed part.
func (ch *channel) stage(batch *sendctx.Ring, xid uint32, proc codec.RDMAProc) []byte {
	h := codec.RDMAHeader{XID: xid, Version: codec.RDMAVersion, Credits: ch.creditWord(), Proc: proc}
	return h.Append(ch.buffer(batch))
}

// send adds a message to the batch.
func (ch *channel) send(batch *sendctx.Ring, msg []byte) {
	if ch.backward {
		ch.parts.send(batch, msg)
	} else {
		ch.post(batch, msg)
	}
}

// post adds a message that is in the batch's own buffer.
func (ch *channel) post(batch *sendctx.Ring, msg []byte) {
	ch.countSent(uint64(len(msg)))
	batch.Send(len(msg), nil)
}

// commonDepth returns the shorter of the two receive queues. An SRQ does not count.
func (ch *channel) commonDepth(peer resume.Peer) int {
	switch {
	case ch.link.Shared():
		return int(peer.Hello.Credits)
	case serverShares(peer):
		return ch.link.InitialCredits()
	}
	return min(ch.link.InitialCredits(), int(peer.Hello.Credits))
}
