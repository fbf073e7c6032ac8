package rpc

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/internal/resume"
	"github.com/goxprt/xprt/transport"
)

// ClientStats is a snapshot of a [Client].
type ClientStats struct {
	Provider  string // "rdma", "tcp" or "mem": of the current link, or of the last; "stream" on another net.Conn
	Fallback  string // why a plain address is on TCP; empty if it is not
	Connected bool   // there is a link now
	Foreign   bool   // the server speaks a standard wire, without xprt's guarantees
	InFlight  int    // calls that hold a credit now, cancelled ones included

	Calls         uint64 // begun, with those that reach an export by copying
	Failures      uint64 // calls that returned an error
	Accesses      uint64 // reads and writes of exports; a batch is one
	BytesSent     uint64 // with headers and bulk data
	BytesReceived uint64 // likewise

	Reconnects    uint64        // links after the first
	DialAttempts  uint64        // connects begun
	Resends       uint64        // calls that went on over a new link, or were sent again
	CreditStalls  uint64        // calls that waited for a credit
	DrainTime     time.Duration // spent on draining failed links
	DrainTimeouts uint64        // drains that hit their time limit

	RegisteredBytes int64 // by xprt in the whole process
	BulkBytes       int64 // mapped for RPC's bulk data in the whole process, Buffers included
}

// add sums up the clients of a Pool.
func (s *ClientStats) add(o ClientStats) {
	if o.Connected || s.Provider == "" {
		s.Provider = o.Provider
	}
	if o.Connected {
		s.Connected, s.Fallback, s.Foreign = true, cmp.Or(s.Fallback, o.Fallback), s.Foreign || o.Foreign
	}
	s.InFlight += o.InFlight
	s.BytesSent += o.BytesSent
	s.BytesReceived += o.BytesReceived
	s.Reconnects += o.Reconnects
	s.DialAttempts += o.DialAttempts
	s.Resends += o.Resends
	s.CreditStalls += o.CreditStalls
	s.DrainTime += o.DrainTime
	s.DrainTimeouts += o.DrainTimeouts
}

func processMemory() (registered, bulk int64) { return mem.Registered(), region.Mapped() }

// linkHistory adds up the counters of a client's past associations.
type linkHistory struct {
	past  resume.Stats
	paths []transport.PathStats
}

func (h *linkHistory) add(stats resume.Stats, paths []transport.PathStats) {
	addLinkStats(&h.past, stats)
	h.paths = addPaths(h.paths, paths)
	h.paths = slices.Delete(h.paths, 0, max(0, len(h.paths)-maxPastPaths))
}

// maxPastPaths bounds the paths that a client remembers, since a name may stand for ever new ones.
const maxPastPaths = 64

// addPaths adds the paths of a later association to sum.
func addPaths(sum, paths []transport.PathStats) []transport.PathStats {
	for _, p := range paths {
		i := slices.IndexFunc(sum, func(known transport.PathStats) bool { return known.Path == p.Path })
		if i < 0 {
			sum = append(sum, p)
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

func addLinkStats(sum *resume.Stats, s resume.Stats) {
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
	c.mu.Lock()
	sum, servers, associations, foreign := c.history.past, slices.Clone(c.servers), c.associations, c.foreign
	c.mu.Unlock()
	n := &c.count
	stats := ClientStats{
		Foreign: foreign, Calls: n.calls.Load(), Failures: n.failures.Load(), Accesses: n.accesses.Load(), Resends: n.Resends.Load(),
		BytesSent: n.Sent.Load(), BytesReceived: n.Received.Load(), CreditStalls: n.CreditStalls.Load(),
	}
	for _, server := range servers {
		addLinkStats(&sum, server.assoc.Stats())
		stats.InFlight += server.assoc.InFlight()
	}
	stats.Provider, stats.Fallback, stats.Connected = sum.Provider, sum.Fallback, sum.Connected
	stats.Reconnects, stats.DialAttempts = sum.Reconnects+max(associations, 1)-1, sum.DialAttempts
	stats.DrainTime, stats.DrainTimeouts = sum.DrainTime, sum.DrainTimeouts
	stats.RegisteredBytes, stats.BulkBytes = processMemory()
	return stats
}

// Paths returns a snapshot of each path that the client knows or has used. It works after Close too. A
// client from [NewClient] has none, unless its connection is a [transport.Conn].
func (c *Client) Paths() []transport.PathStats {
	c.mu.Lock()
	sum, servers := slices.Clone(c.history.paths), slices.Clone(c.servers)
	c.mu.Unlock()
	for _, server := range servers {
		sum = addPaths(sum, server.assoc.Paths())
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

	Calls         uint64 // begun, streams included
	Panics        uint64 // in handlers
	BytesSent     uint64 // with headers and bulk data
	BytesReceived uint64 // likewise

	Reconnects    uint64        // links of xprt clients after their first
	Callbacks     uint64        // begun through a Peer
	Resends       uint64        // calls that went on over a new link, and did not run again
	DrainTime     time.Duration // spent on draining failed links
	DrainTimeouts uint64        // drains that hit their time limit

	MemoryBytes     int64 // counted against Config.MaxMemory now
	RegisteredBytes int64 // by xprt in the whole process
	BulkBytes       int64 // mapped for RPC's bulk data in the whole process, Buffers included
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

func (p *Peer) addTo(sum *ServerStats) {
	s, n := p.assoc.Stats(), &p.count
	sum.Exports += p.exports.count()
	sum.add(ServerStats{
		Running: int(n.running.Load()), Calls: n.calls.Load(), Callbacks: n.callbacks.Load(), Resends: n.Resends.Load(),
		BytesSent: n.Sent.Load(), BytesReceived: n.Received.Load(),
		Reconnects: s.Reconnects, DrainTime: s.DrainTime, DrainTimeouts: s.DrainTimeouts,
	})
}

// Stats returns a snapshot of the server. It works after Close too.
func (s *Server) Stats() ServerStats {
	s.mu.Lock()
	sum, clients := s.past, slices.Collect(maps.Keys(s.clients))
	s.mu.Unlock()
	for _, client := range clients {
		client.addTo(&sum)
		if client.ctx.Err() == nil {
			sum.Clients++
			if !client.assoc.Stats().Connected {
				sum.Absent++
			}
		}
	}
	sum.Handshakes, sum.Refused = max(0, int(s.open.Load())-sum.Clients), s.refused.Load()
	if own, ok := s.listener.(*transport.Listener); ok {
		conns := own.Stats()
		sum.Fallback = conns.Fallback
		sum.Handshakes += conns.Handshakes
		sum.Refused += conns.Refused
	}
	sum.MemoryBytes, sum.Waiting = s.quota.Usage()
	sum.Panics = s.panics.Load()
	sum.RegisteredBytes, sum.BulkBytes = processMemory()
	return sum
}
