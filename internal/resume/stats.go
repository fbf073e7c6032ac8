package resume

import (
	"errors"
	"slices"
	"time"
)

// PathStats has the fields of transport.PathStats, which documents them.
type PathStats struct {
	Path     string
	Provider string
	Active   int
	Standby  bool
	Silent   bool

	Links         uint64
	Failures      uint64
	BytesSent     uint64
	BytesReceived uint64
	LastError     string
}

// maxPathTotals bounds the paths that a session remembers, since a name may keep resolving to new ones.
const maxPathTotals = 64

// Paths returns a snapshot of each path that the session knows or has used.
func (s *Session) Paths() []PathStats {
	s.mu.Lock()
	defer s.mu.Unlock()
	all := slices.Clone(s.pathTotals)
	if d := s.machine.dialing; d != nil {
		for _, p := range d.usablePaths() {
			entry(&all, p)
		}
	}
	for _, l := range s.machine.links {
		c := s.candidateLocked(l.id)
		stats := entry(&all, l.path)
		c.addTo(stats)
		if l.established() && c.link.Err() == nil {
			stats.Active += count(l.state == linkActive)
			stats.Standby = stats.Standby || l.state == linkStandby
			stats.Silent = stats.Silent || l.silent
		}
	}
	return all
}

// entry returns p's entry in list, which it adds if there is none.
func entry(list *[]PathStats, p path) *PathStats {
	name := p.String()
	i := slices.IndexFunc(*list, func(s PathStats) bool { return s.Path == name })
	if i < 0 {
		i = len(*list)
		*list = append(*list, PathStats{Path: name, Provider: p.provider.Name()})
	}
	return &(*list)[i]
}

func (c *candidate) addTo(stats *PathStats) {
	stats.Links += uint64(count(c.channel.Load() != nil || c.peer.stoodBy))
	if c.opened != nil {
		sent, received := c.opened.Traffic()
		stats.BytesSent += sent
		stats.BytesReceived += received
	}
}

// addToTotalsLocked adds a link that is gone to the record of its path.
func (s *Session) addToTotalsLocked(c *candidate) {
	if len(s.pathTotals) == maxPathTotals {
		s.pathTotals = slices.Delete(s.pathTotals, 0, 1)
	}
	stats := entry(&s.pathTotals, s.machine.link(c.id).path)
	c.addTo(stats)
	if cause := c.cause; cause != nil && !errors.Is(cause, errDisplaced) && !errors.Is(cause, errOver) && !errors.Is(cause, errNotNeeded) {
		stats.Failures++
		stats.LastError = cause.Error()
	}
}

// Stats are a session's counters.
type Stats struct {
	Provider      string // of the current or last link
	Fallback      string // why that is TCP behind a plain address
	Connected     bool
	Shared        bool // the link's receives come from an SRQ
	Reconnects    uint64
	DialAttempts  uint64
	DrainTime     time.Duration
	DrainTimeouts uint64
}

// Stats returns a snapshot of the counters.
func (s *Session) Stats() Stats {
	s.mu.Lock()
	defer s.mu.Unlock()
	stats, c := s.machine.stats, s.activeLocked()
	stats.Connected = c != nil && c.link.Err() == nil
	return stats
}
