package soft

import "github.com/goxprt/xprt/verbs"

// NewPortableTCP returns the TCP provider of systems without a poller.
func NewPortableTCP(p Personality) verbs.Provider { return newTCP(p, false) }

// Notified reports whether Wait would return at once.
func Notified(c verbs.CQ) bool { return len(c.(*cq).notify) > 0 }

// Placed returns how much of the current frame's payload a queue pair has taken from its socket.
func Placed(v verbs.QP) int {
	q := v.(*qp)
	q.rq.mu.Lock()
	defer q.rq.mu.Unlock()
	return q.link.(*tcpLink).rx.placed
}

// Waiting reports whether a message is waiting for a receive of the queue pair.
func Waiting(v verbs.QP) bool {
	q := v.(*qp)
	q.rq.mu.Lock()
	defer q.rq.mu.Unlock()
	return q.rq.waiting
}

// Blocked reports whether a queue pair has found its socket full.
func Blocked(v verbs.QP) bool {
	q := v.(*qp)
	q.sq.mu.Lock()
	defer q.sq.mu.Unlock()
	return q.link.(*tcpLink).tx.blocked
}
