package rpc

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/internal/resume"
	"github.com/goxprt/xprt/internal/rpcwire"
	"github.com/goxprt/xprt/transport"
)

// ClientStats is a snapshot of a [Client].
type ClientStats struct {
	Provider  string // "rdma", "tcp" or "mem": of the current link, or of the last; "stream" on another net.Conn
	Fallback  string // why a plain address is on TCP; empty if it is not
	Connected bool   // there is a link now
	Foreign   bool   // the server is not xprt, so a call may run more than once
	InFlight  int    // calls that hold a credit now, cancelled ones included

	Calls         uint64 // begun, with those that reach an export by copying
	Failures      uint64 // calls that returned an error
	Accesses      uint64 // reads and writes of exports; a batch is one
	BytesSent     uint64 // messages, Read chunks and writes, with headers
	BytesReceived uint64 // messages, Write and Reply chunks and reads, with headers

	Reconnects    uint64        // links after the first
	DialAttempts  uint64        // connects begun
	Resends       uint64        // calls sent again after a link failed
	CreditStalls  uint64        // calls that waited for a credit
	DrainTime     time.Duration // spent on draining failed links
	DrainTimeouts uint64        // drains that hit their time limit

	RegisteredBytes int64 // by xprt in the whole process
	BulkBytes       int64 // mapped for RPC's bulk data in the whole process, Buffers included
}

type clientCounters struct{ calls, accesses, sessions, resends, stalls uint64 }

// sessionHistory adds up the counters of a client's sessions.
type sessionHistory struct {
	live  []session // oldest first
	past  resume.Stats
	paths []transport.PathStats // of the past ones
}

func (h *sessionHistory) retire(s session, stats resume.Stats, paths []resume.PathStats) {
	h.live = slices.DeleteFunc(h.live, func(o session) bool { return o == s })
	h.add(stats, paths)
}

func (h *sessionHistory) add(stats resume.Stats, paths []resume.PathStats) {
	addSession(&h.past, stats)
	h.paths = addPaths(h.paths, paths)
	h.paths = slices.Delete(h.paths, 0, max(0, len(h.paths)-maxPastPaths))
}

// maxPastPaths bounds the paths that a client remembers, since a name may stand for ever new ones.
const maxPastPaths = 64

// addPaths adds the paths of a later session to sum.
func addPaths(sum []transport.PathStats, paths []resume.PathStats) []transport.PathStats {
	for _, p := range paths {
		i := slices.IndexFunc(sum, func(known transport.PathStats) bool { return known.Path == p.Path })
		if i < 0 {
			sum = append(sum, transport.PathStats(p))
			continue
		}
		s := &sum[i]
		s.Active += p.Active
		s.Standby = s.Standby || p.Standby
		s.Silent = s.Silent || p.Silent
		s.Links += p.Links
		s.Failures += p.Failures
		s.BytesSent += p.BytesSent
		s.BytesReceived += p.BytesReceived
		s.LastError = cmp.Or(p.LastError, s.LastError)
	}
	return sum
}

func addSession(sum *resume.Stats, s resume.Stats) {
	if s.Provider != "" {
		sum.Provider, sum.Fallback = s.Provider, s.Fallback
	}
	sum.Connected = sum.Connected || s.Connected
	sum.Reconnects += s.Reconnects
	sum.DialAttempts += s.DialAttempts
	sum.DrainTime += s.DrainTime
	sum.DrainTimeouts += s.DrainTimeouts
}

// Stats returns a snapshot of the client. It works after Close too.
func (c *Client) Stats() ClientStats {
	if c.conns != nil {
		return c.conns.stats()
	}
	d := &c.calls
	d.mu.Lock()
	n, sum, live := d.count, c.history.past, slices.Clone(c.history.live)
	foreign, inFlight, traffic := d.foreign, len(d.slots)-len(d.free), c.traffic
	d.mu.Unlock()
	for _, s := range live {
		addSession(&sum, s.Stats())
	}
	return ClientStats{
		Foreign: foreign, InFlight: inFlight, Calls: n.calls, Failures: d.failures.Load(), Accesses: n.accesses,
		BytesSent: traffic.Sent, BytesReceived: traffic.Received, Resends: n.resends, CreditStalls: n.stalls,
	}.with(sum, n.sessions)
}

// with adds the sum of a client's sessions, and the process's memory.
func (s ClientStats) with(sum resume.Stats, sessions uint64) ClientStats {
	s.Provider, s.Fallback, s.Connected = sum.Provider, sum.Fallback, sum.Connected
	s.Reconnects, s.DialAttempts = sum.Reconnects+sessions-1, sum.DialAttempts
	s.DrainTime, s.DrainTimeouts = sum.DrainTime, sum.DrainTimeouts
	s.RegisteredBytes, s.BulkBytes = mem.Registered(), region.Mapped()
	return s
}

// Paths returns a snapshot of each path that the client knows or has used. It works after Close too. A
// client from [NewClient] has none, unless its connection is a [transport.Conn].
func (c *Client) Paths() []transport.PathStats {
	if c.conns != nil {
		return c.conns.paths()
	}
	c.mu.Lock()
	sum, live := slices.Clone(c.history.paths), slices.Clone(c.history.live)
	c.mu.Unlock()
	for _, s := range live {
		sum = addPaths(sum, s.Paths())
	}
	return sum
}

// ServerStats is a snapshot of a [Server]. Its counters include the clients that have left.
type ServerStats struct {
	Fallback   string // why a plain address is served on TCP alone; empty if it is not
	Clients    int    // known now
	Absent     int    // of those, the ones without a link
	Handshakes int    // pending now
	Running    int    // calls whose handler has not returned
	Waiting    int    // calls that wait for Config.MaxMemory
	Exports    int    // open now
	Refused    uint64 // connection requests turned away

	Calls         uint64 // begun; a resend from an xprt client does not count again
	Panics        uint64 // in handlers
	BytesSent     uint64 // messages, Write and Reply chunks, with headers
	BytesReceived uint64 // messages and Read chunks, with headers

	Reconnects    uint64        // links of xprt clients after their first
	Callbacks     uint64        // begun through a Peer
	Resends       uint64        // calls that came again after a link failed, and did not run again
	DrainTime     time.Duration // spent on draining failed links
	DrainTimeouts uint64        // drains that hit their time limit

	MemoryBytes     int64  // counted against Config.MaxMemory now
	ReplyCacheBytes int64  // kept now; never more than Config.ReplyCache
	Evictions       uint64 // replies dropped, or never kept, for want of room
	RegisteredBytes int64  // by xprt in the whole process
	BulkBytes       int64  // mapped for RPC's bulk data in the whole process, Buffers included
}

type peerCounters struct {
	calls, resends uint64
	running        int
	traffic        rpcwire.Traffic
}

// addTo adds the peer's counters to sum. The caller holds no lock.
func (p *peer) addTo(sum *ServerStats) {
	s := p.session.Stats()
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.callbacks != nil {
		sum.Callbacks += p.callbacks.count.calls
	}
	sum.ReplyCacheBytes += p.slots.held
	if exports := p.identity.exports; exports != nil {
		sum.Exports += len(exports.all)
	}
	sum.add(ServerStats{
		Running: p.count.running, Calls: p.count.calls, Resends: p.count.resends,
		BytesSent: p.count.traffic.Sent, BytesReceived: p.count.traffic.Received,
		Reconnects: s.Reconnects, DrainTime: s.DrainTime, DrainTimeouts: s.DrainTimeouts,
	})
}

func (s *ServerStats) add(o ServerStats) {
	s.Running += o.Running
	s.Calls += o.Calls
	s.Callbacks += o.Callbacks
	s.Resends += o.Resends
	s.BytesSent += o.BytesSent
	s.BytesReceived += o.BytesReceived
	s.Reconnects += o.Reconnects
	s.DrainTime += o.DrainTime
	s.DrainTimeouts += o.DrainTimeouts
}

// Stats returns a snapshot of the server. It works after Close too.
func (s *Server) Stats() ServerStats {
	if s.conns != nil {
		sum := s.conns.stats()
		sum.RegisteredBytes, sum.BulkBytes = mem.Registered(), region.Mapped()
		return sum
	}
	s.mu.Lock()
	sum, peers := s.past, slices.Collect(maps.Keys(s.peers))
	s.mu.Unlock()
	for _, p := range peers {
		p.addTo(&sum)
	}
	l := s.listener.Stats()
	sum.Fallback, sum.Clients, sum.Absent, sum.Handshakes, sum.Refused = l.Fallback, l.Sessions, l.Absent, l.Handshakes, l.Refused
	sum.MemoryBytes, sum.Waiting = s.memory.usage()
	sum.Panics, sum.Evictions = s.panics.Load(), s.cache.evictions.Load()
	sum.ReplyCacheBytes = min(sum.ReplyCacheBytes, s.cache.used.Load()) // the clients were not all seen at one moment
	sum.RegisteredBytes, sum.BulkBytes = mem.Registered(), region.Mapped()
	return sum
}
