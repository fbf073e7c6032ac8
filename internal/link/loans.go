package link

import (
	"sync"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/internal/fifo"
	"github.com/goxprt/xprt/sendctx"
	"github.com/goxprt/xprt/verbs"
)

// Loans save a protocol copies. It may fill a send buffer long before the post and keep it afterwards, and it may leave
// a message in its receive buffer until the user reads it. The drain takes all loans back, so data that must outlive
// the link is copied then, and only then.

const (
	// maxSendLoans bounds what a link's end may have to copy.
	maxSendLoans = 40
	// sendReserve is how many large send buffers are never lent, so that links without a loan still get one for each post.
	sendReserve = firstLargeSends / 4
	// receiveReserve is how many of a link's receives are never lent, so that credits and control flow on.
	receiveReserve = MinCredits + 1
)

// A LoanHolder is the protocol to which a link lends its buffers.
type LoanHolder interface {
	// GiveBack runs once, late in the drain, when no handler runs any more. The holder releases its
	// loans now or within the time of a copy, and asks for no more.
	GiveBack()
}

// A Loan is one of a link's buffers in its holder's hands. Anyone may hold and release it.
type Loan struct {
	link    *Link
	holds   atomic.Int32
	send    *sendctx.Buffer // nil for a receive buffer
	receive uint32          // its number in the pool
}

var spareLoans = sync.Pool{New: func() any { return new(Loan) }}

// loans is a link's account of what it has lent.
type loans struct {
	holder atomic.Pointer[LoanHolder]
	open   sync.WaitGroup // counts the loans that are held
	sends  atomic.Int32   // counts those of send buffers

	// Guarded by the poller's lock.
	queue    fifo.Queue[*Loan] // the loans of receive buffers that are not back in their pool, oldest first
	returned []uint32          // scratch
}

// LendTo names the link's holder, before its first loan.
func (l *Link) LendTo(b LoanHolder) { l.loans.holder.Store(&b) }

func (l *Link) newLoan() *Loan {
	loan := spareLoans.Get().(*Loan)
	loan.link = l
	loan.holds.Store(1)
	l.loans.open.Add(1)
	return loan
}

func (n *Loan) recycle() {
	n.link, n.send = nil, nil
	spareLoans.Put(n)
}

// LendSend lends a large send buffer, held once, or returns nil if there are too few. The holder calls
// it under a lock that its GiveBack takes.
func (l *Link) LendSend() *Loan {
	lent := int(l.loans.sends.Load())
	if l.failed.Load() || lent >= maxSendLoans {
		return nil
	}
	buffer := l.buffers.ring.Take(sendReserve + lent/8)
	if buffer == nil {
		return nil
	}
	l.loans.sends.Inc()
	loan := l.newLoan()
	loan.send = buffer
	return loan
}

// LendReceived lends the buffer of the message that the handler is receiving, held once. It returns nil
// if the link cannot spare it. After the release the buffer backs a credit again once the link is next
// polled, ticked or collected.
func (l *Link) LendReceived() *Loan {
	if l.failed.Load() || l.Receives()-l.loans.queue.Len() <= receiveReserve {
		return nil
	}
	loan := l.newLoan()
	loan.receive = l.receivePool().Keep()
	l.loans.queue.Push(loan)
	return loan
}

// A receivePool is a link's own pool of receives, or its part of an SRQ.
type receivePool interface {
	Fit(borrowed int) (int, error)
	Keep() (buffer uint32)
	Return(buffers []uint32) error
}

func (l *Link) receivePool() receivePool {
	if l.member != nil {
		return l.member
	}
	return l.buffers.pool
}

// Bytes returns the memory of a send buffer.
func (n *Loan) Bytes() []byte { return n.send.Bytes() }

// Send adds a Send of msg, which is part of a send buffer, to a batch of the same link. There must be room.
// The Send has a hold of its own.
func (n *Loan) Send(batch *sendctx.Ring, msg []byte) {
	n.Hold()
	batch.Add(verbs.SendWR{Op: verbs.OpSend, Buf: msg, LKey: n.send.LKey()}, n)
}

// Completed implements [sendctx.Completer].
func (n *Loan) Completed(error) { n.Release() }

// Hold adds a hold to a loan that is held.
func (n *Loan) Hold() { n.holds.Inc() }

// Release ends a hold. It does not block.
func (n *Loan) Release() {
	l, send := n.link, n.send // a receive buffer's loan may be recycled as soon as it has no hold
	if n.holds.Dec() > 0 {
		return
	}
	if send != nil {
		send.Return()
		l.loans.sends.Dec()
		n.recycle()
	}
	l.loans.open.Done()
}

// Collect reposts released receive buffers now, and then runs the handler's Polled. The caller holds no
// lock that a handler takes.
func (l *Link) Collect() {
	l.poller.mu.Lock()
	defer l.poller.mu.Unlock()
	l.collectLocked()
}

func (l *Link) collectLocked() {
	if l.repostLocked() && !l.failed.Load() {
		l.handler.Polled()
	}
}

// repostLocked gives released receive buffers back to their pool, and reports whether there were any.
func (l *Link) repostLocked() bool {
	s := &l.loans
	s.returned = s.returned[:0]
	for s.queue.Len() > 0 && s.queue.Peek().holds.Load() == 0 {
		loan := s.queue.Pop()
		s.returned = append(s.returned, loan.receive)
		loan.recycle()
	}
	if len(s.returned) == 0 {
		return false
	}
	switch err := l.receivePool().Return(s.returned); {
	case err == nil:
	case l.member != nil:
		l.dom.retire(err)
	default:
		l.Fail(err)
	}
	return true
}

// reclaimLoans returns when none of the link's buffers is lent. Its ring has been reclaimed.
func (l *Link) reclaimLoans() {
	if b := l.loans.holder.Load(); b != nil {
		(*b).GiveBack()
	}
	l.loans.open.Wait()
	l.Collect()
}
