package resume

import (
	"errors"
	"slices"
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

// maxTallies bounds the paths that a session remembers, since a name may stand for ever new ones.
const maxTallies = 64

// Paths returns a snapshot of each path that the session knows or has used.
func (s *Session) Paths() []PathStats {
	s.mu.Lock()
	defer s.mu.Unlock()
	all := slices.Clone(s.tallies)
	if d := s.machine.dialing; d != nil {
		for _, p := range d.usablePaths() {
			entry(&all, p)
		}
	}
	for _, l := range s.machine.links {
		c := s.candidateLocked(l.id)
		stats := entry(&all, l.path)
		c.addTo(stats)
		if l.placed() && c.link.Err() == nil {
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

// tallyLocked adds a link that is gone to the record of its path.
func (s *Session) tallyLocked(c *candidate) {
	if len(s.tallies) == maxTallies {
		s.tallies = slices.Delete(s.tallies, 0, 1)
	}
	stats := entry(&s.tallies, s.machine.link(c.id).path)
	c.addTo(stats)
	if cause := c.cause; cause != nil && !errors.Is(cause, errDisplaced) && !errors.Is(cause, errOver) && !errors.Is(cause, errNotNeeded) {
		stats.Failures++
		stats.LastError = cause.Error()
	}
}
