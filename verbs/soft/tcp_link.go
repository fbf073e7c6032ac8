package soft

import (
	"net"
	"slices"

	"github.com/goxprt/xprt/verbs"
)

// A tcpLink carries a queue pair's traffic as frames on a socket.
type tcpLink struct {
	q      *qp
	sock   socket // changed under both locks; nil before the start and after the end
	dialer bool
	tx     transmitter
	rx     receiver
}

// start takes over conn, even if it fails.
func (l *tcpLink) start(conn *net.TCPConn) (err error) {
	q := l.q
	q.rq.mu.Lock()
	defer q.rq.mu.Unlock()
	q.sq.mu.Lock()
	defer q.sq.mu.Unlock()
	switch {
	case q.closed.Load():
		abort(conn)
		err = closed(qpName)
	case q.cq.poller != nil:
		l.sock, err = q.cq.poller.adopt(conn, l)
	default:
		l.sock = newPortableSocket(conn, l)
	}
	l.tx.down = err != nil
	return err
}

// endLocked closes the socket and fails the sends that it leaves behind. It needs both locks.
func (l *tcpLink) endLocked(peerEnded bool) {
	if l.sock == nil {
		return
	}
	switch {
	case peerEnded:
		l.sock.close(closeReset)
	case l.dialer && l.tx.offset == 0: // only a dialer loses a port to TIME_WAIT
		l.sock.close(closePeerFirst)
	default:
		l.sock.close(closeGraceful)
	}
	l.sock = nil
	l.rx = receiver{}
	l.q.rq.stopWaitingLocked()
	l.stopSendingLocked()
}

// stopSendingLocked needs both locks, since it may end a Read that the receiver is filling.
func (l *tcpLink) stopSendingLocked() {
	q := l.q
	l.tx = transmitter{down: true}
	if q.sq.sent > 0 && !q.failed.Load() {
		q.failSendLocked(verbs.StatusRetryExceeded)
	}
	l.transmitLocked()
}

// hangUpLocked ends the connection because of the peer. It needs rq.mu.
func (l *tcpLink) hangUpLocked() {
	l.q.raise(verbs.EventDisconnected)
	l.q.sq.mu.Lock()
	defer l.q.sq.mu.Unlock()
	l.endLocked(true)
}

// refuseLocked fails the queue pair and ends the connection, first telling the peer why if the
// socket has room between two frames. It needs rq.mu.
func (l *tcpLink) refuseLocked(why verbs.Status) {
	q := l.q
	q.sq.mu.Lock()
	defer q.sq.mu.Unlock()
	l.transmitLocked() // send the responses to earlier Reads first
	q.fail()
	if l.tx.offset == 0 && !l.tx.down {
		b := q.cq.getBatch()
		b.add(&header{kind: frameTerminate, code: uint8(max(slices.Index(terminateCodes[:], why), 0))}, nil, nil, 0)
		l.sock.write(b.seal())
		q.cq.putBatch(b)
	}
	q.raise(verbs.EventDisconnected)
	l.endLocked(false)
}

func (l *tcpLink) disconnect() { l.shut(l.q.dev.traits.LateSuccess) }
func (l *tcpLink) qpClosed()   { l.shut(false) }

func (l *tcpLink) shut(keepReading bool) {
	q := l.q
	q.rq.mu.Lock()
	q.sq.mu.Lock()
	switch {
	case !keepReading:
		l.endLocked(false)
	case l.sock != nil && !l.tx.down:
		l.sock.closeWrite()
		l.sock.want(!l.rx.stalled, false)
		l.stopSendingLocked()
	}
	q.sq.mu.Unlock()
	q.rq.mu.Unlock()
	q.flushIfFailed()
}

// qpFailed refuses a message that was waiting for a receive.
func (l *tcpLink) qpFailed() { l.retryRecv() }
