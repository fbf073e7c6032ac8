package rpcrdma

import (
	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/resume"
	"github.com/goxprt/xprt/internal/rpcwire"
)

// A server with many clients takes their messages from an SRQ, of which a link has a small share. That
// cannot back a receive for each call in progress, and need not: a receive is free again as soon as its
// message is parsed. So on such a link the client also counts receives. Each of its messages takes one,
// but for the control messages and their acknowledgements, and each of the server's gives back what is free.
//
// A client that runs out says so in a control message, whose acknowledgement brings more. So slow calls
// hold no receives, and a link moves on even if it can borrow none.

// firstReceives is what a client may use of a link's reserve.
const firstReceives = link.MinCredits - controlReceives

// serverShares reports whether the server that sent peer's hello has the link on an SRQ.
func serverShares(peer resume.Peer) bool {
	return peer.Hello.Credits == link.MinCredits
}

// A borrower is a client's count of the server's receives. It is nil if they are the link's own.
type borrower struct {
	link     *link.Link
	receives int
	starved  bool // a message waits for one
	recalled bool
}

// maySend reports whether a message that is waiting can go now.
func (b *borrower) maySend() bool {
	if b == nil || b.receives > 0 {
		return true
	}
	b.starved = true
	b.link.Note(link.Sent) // as good as sent: the link is to be watched for silence
	return false
}

func (b *borrower) spend() {
	if b != nil {
		b.receives--
	}
}

func (b *borrower) earn(n uint32) error {
	if n > uint32(resume.MaxDepth-b.receives) {
		return rpcwire.ProtocolError("it grants more than %d receives", resume.MaxDepth)
	}
	b.receives += int(n)
	b.starved = b.starved && n == 0
	return nil
}

func (b *borrower) hasNews() bool { return b != nil && (b.starved || b.recalled) }

func (b *borrower) appendNotices(msg []byte) []byte {
	if b.starved {
		msg = codec.Notice{Kind: codec.NoticeStarved}.Append(msg)
	}
	if spare := b.receives - firstReceives; b.recalled && spare > 0 {
		b.receives -= spare
		msg = codec.Notice{Kind: codec.NoticeReturn, XID: uint32(spare)}.Append(msg)
	}
	b.recalled = false
	return msg
}

// A lender is the server's side of that count. It is nil if the link has receives of its own.
type lender struct {
	link    *link.Link
	granted int  // receives that the client may use
	used    bool // one, since the last tick
}

func (l *lender) free() int { return l.link.PostedReceives() - controlReceives - l.granted }

// grant returns the credit word of a message that is being sent.
func (l *lender) grant() uint32 {
	n := l.free()
	l.granted += n
	return uint32(n)
}

// take accounts for a message of the client's.
func (l *lender) take() error {
	if l.granted == 0 {
		return rpcwire.ProtocolError("it sent a message for which it had no receive")
	}
	l.granted--
	l.used = true
	return nil
}

func (l *lender) heed(n codec.Notice) {
	if n.Kind == codec.NoticeStarved {
		l.link.Borrow()
		l.link.RequestTick()
		l.used = true
	} else {
		l.granted -= int(min(n.XID, uint32(l.granted)))
		l.repay()
	}
}

func (l *lender) repay() { l.link.Repay(min(l.link.Borrowed(), l.free())) }

// tick gives back what an idle link has borrowed, and reports whether the client must be asked for the rest.
func (l *lender) tick() (recall bool) {
	if l == nil || l.link.Borrowed() == 0 {
		return false
	}
	l.link.RequestTick()
	if l.used {
		l.used = false
		return false
	}
	l.repay()
	return l.link.Borrowed() > 0
}
