package verbstest

import "github.com/goxprt/xprt/verbs"

// sharing connects two clients to two QPs on one SRQ and one CQ.
func (r *rig) sharing() (clients, servers [2]*end, depth int) {
	r.Helper()
	depth = min(r.depth, r.attr.MaxSRQWR)
	clients[0], servers[0] = r.pair(endConfig{}, endConfig{srqDepth: depth})
	clients[1], servers[1] = r.pair(endConfig{}, endConfig{beside: servers[0]})
	if servers[0].num == servers[1].num {
		r.Fatalf("two open QPs have the number %d", servers[0].num)
	}
	return clients, servers, depth
}

// Receives are taken in the order posted, and complete under the number of the QP that took them.
func checkSRQ(r *rig) {
	clients, servers, depth := r.sharing()
	for base := 0; base < 3*depth; base += depth {
		servers[0].postRecv(servers[0].allRecvs()[base:][:depth]...)
		for i := base; i < base+depth; i++ {
			c, s := clients[i/2%2], servers[i/2%2]
			c.do(c.sendWR(i + 100))
			s.received(i, i+100)
		}
	}
	servers[1].sendTo(clients[1], 0)
	r.quiet()
}

func checkSRQFull(r *rig) {
	depth := min(3, r.attr.MaxSRQWR)
	c, s := r.pair(endConfig{}, endConfig{srqDepth: depth})
	n, err := s.srq.PostRecv(s.allRecvs())
	r.partial(n, err, depth)
	for i := range n {
		c.do(c.sendWR(i))
		s.received(i, i)
	}
	c.sendTo(s, n)
	r.quiet()
}

func checkSRQOutlivesQP(r *rig) {
	clients, servers, depth := r.sharing()
	dead := servers[0]
	dead.postRecv(dead.allRecvs()[:depth]...)
	dead.fail()
	if r.attr.LastWQE {
		r.until("EventLastWQE", func() bool { return dead.saw(verbs.EventLastWQE) })
		clients[0].post(clients[0].sendWR(0)) // after which the QP takes nothing
		r.pause()
		clients[0].fail()
		clients[0].take(0)
	}
	r.quiet()
	r.release(dead.qp)
	for i := range depth {
		clients[1].do(clients[1].sendWR(i))
		servers[1].received(i, i)
	}
	if servers[1].saw(verbs.EventLastWQE) {
		r.Error("EventLastWQE went to a working QP")
	}
	servers[1].postRecv(dead.recvWR(0)) // closing the SRQ discards it
}
