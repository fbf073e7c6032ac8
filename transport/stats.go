package transport

import (
	"net"
	"time"

	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/internal/resume"
)

// Stats is a snapshot of a [Conn].
type Stats struct {
	ID        uint64 // names the Conn in this process's logs and Changes
	Provider  string // "rdma", "tcp" or "mem": of the current link, or of the last
	Fallback  string // why a plain address is on TCP; empty if it is not
	Connected bool   // there is a link now
	Shared    bool   // the link receives from the listener's SRQ

	BytesSent        uint64 // taken by Write and SendMessage
	BytesReceived    uint64 // returned by Read and ReceiveMessage
	MessagesSent     uint64
	MessagesReceived uint64

	Reconnects    uint64        // links after the first
	DialAttempts  uint64        // connects begun, on the dialing side
	ReplayedBytes uint64        // sent again after a link failed
	CreditStalls  uint64        // times that data waited for the peer to post receives
	DrainTime     time.Duration // spent on draining failed links
	DrainTimeouts uint64        // drains that hit Config.DrainTimeout

	RegisteredBytes int64 // by xprt in the whole process, since Conns share their buffers
}

// add adds o's counters to s.
func (s *Stats) add(o Stats) {
	s.BytesSent += o.BytesSent
	s.BytesReceived += o.BytesReceived
	s.MessagesSent += o.MessagesSent
	s.MessagesReceived += o.MessagesReceived
	s.Reconnects += o.Reconnects
	s.ReplayedBytes += o.ReplayedBytes
	s.CreditStalls += o.CreditStalls
	s.DrainTime += o.DrainTime
	s.DrainTimeouts += o.DrainTimeouts
}

// counters are the part of Stats that a Conn keeps itself.
type counters struct {
	bytesSent, bytesReceived       uint64
	messagesSent, messagesReceived uint64
	replayed, stalls               uint64
}

// Stats returns a snapshot of the Conn. It works after Close too.
func (c *Conn) Stats() Stats {
	s := c.session.Stats()
	c.mu.Lock()
	n := c.count
	c.mu.Unlock()
	return Stats{
		ID: c.session.Serial(), Provider: s.Provider, Fallback: s.Fallback, Connected: s.Connected, Shared: s.Shared,
		BytesSent: n.bytesSent, BytesReceived: n.bytesReceived,
		MessagesSent: n.messagesSent, MessagesReceived: n.messagesReceived,
		Reconnects: s.Reconnects, DialAttempts: s.DialAttempts, ReplayedBytes: n.replayed, CreditStalls: n.stalls,
		DrainTime: s.DrainTime, DrainTimeouts: s.DrainTimeouts, RegisteredBytes: mem.Registered(),
	}
}

// PathStats is a snapshot of one path: a provider, an address and, if it has them, a source and a device.
// On the accepting side the address is the listener's.
type PathStats struct {
	Path     string // as an address for Dial
	Provider string
	Active   int  // links that carry traffic now
	Standby  bool // the standby link is here
	Silent   bool // a link here owes an answer and gives none

	Links         uint64 // that have been active or the standby here
	Failures      uint64 // of dials and of links
	BytesSent     uint64 // with what was sent again
	BytesReceived uint64
	LastError     string // of the last failure
}

// Paths returns a snapshot of each path that the Conn knows or has used. It works after Close too.
func (c *Conn) Paths() []PathStats {
	var paths []PathStats
	for _, p := range c.session.Paths() {
		paths = append(paths, PathStats(p))
	}
	return paths
}

// ListenerStats is a snapshot of a [Listener].
type ListenerStats struct {
	Fallback   string // why a plain address is served on TCP alone; empty if it is not
	Conns      int    // open now, or waiting for Accept even if they have ended
	Absent     int    // of those, the ones without a link
	Handshakes int    // pending now
	Refused    uint64 // requests turned away

	// Total has RegisteredBytes, and the sums of the counters of all the listener's Conns. An ended
	// Conn counts as it was when its last link was drained.
	Total Stats

	Waiting   int    // of Conns, the ones that wait for Accept
	HeldBytes int64  // for those and the absent ones; Config.MaxAbsentBytes limits this
	Plain     uint64 // plain TCP clients taken so far, with Config.Plain
}

// A Change reports a change in the state of a Conn or of an RPC peer.
type Change struct {
	Kind          ChangeKind
	ID            uint64 // as in Stats
	Provider      string // of the new link, or else of the last
	Fallback      string // why a plain address is on TCP; empty if it is not
	Local, Remote net.Addr
	Cause         error // with LinkLost and DrainFailed, and with Closed unless the end was clean
}

// A ChangeKind says what a [Change] is about. It is a string, fit to print.
type ChangeKind = resume.ChangeKind

// Kinds of [Change]. More may be added.
const (
	// Connected is the first change.
	Connected = resume.Connected
	// LinkLost says that the link failed, and the Conn waits for another.
	LinkLost = resume.LinkLost
	// Resumed says that it has a new link on the same provider.
	Resumed = resume.Resumed
	// Moved says that it has a new link on another provider.
	Moved = resume.Moved
	// Switched says that traffic has gone to another path of the same provider. On a dialer it follows
	// Resumed.
	Switched = resume.Switched
	// DrainFailed says that a link's drain hit its time limit, or its buffers are quarantined.
	DrainFailed = resume.DrainFailed
	// Closed says that the Conn has ended. Only DrainFailed may follow.
	Closed = resume.Closed
)
