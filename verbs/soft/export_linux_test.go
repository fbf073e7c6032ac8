package soft

import "github.com/goxprt/xprt/verbs"

// Descriptor returns the socket of a connected queue pair.
func Descriptor(q verbs.QP) int { return q.(*qp).link.(*tcpLink).sock.(*rawSocket).fd }
