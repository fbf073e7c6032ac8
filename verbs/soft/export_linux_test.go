package soft

import "github.com/goxprt/xprt/verbs"

// Descriptor returns the socket of a connected queue pair.
func Descriptor(v verbs.QP) int {
	q := v.(*qp)
	q.sq.mu.Lock()
	defer q.sq.mu.Unlock()
	return q.link.(*tcpLink).sock.(*polledSocket).fd
}
