package resume

import (
	"errors"
	"time"
)

// A crowded listener serves links from an SRQ, whose small buffers slow a heavy sender down. Such a dialer
// trades its link for a roomy one, which has receives of its own, and trades that back when it no longer needs it.

// A resize that has come to nothing is tried again at doubling intervals between these.
const (
	resizeFirst   = time.Second
	resizeLongest = time.Minute
)

// resizeTime is ample for a resize. It counts against the resume window, so a session with less has none.
const resizeTime = time.Second

var errNoRoom = errors.New("the listener has no roomy link to spare")

// A Size says how a link's receives at the listener could be changed.
type Size uint8

// Sizes of a link.
const (
	Fixed   Size = iota // they cannot
	Cramped             // they are shared, and a roomy link may be had
	Roomy               // they are lent for heavy traffic
)

// Resizes reports whether sessions with these settings can afford a resize.
func (c *Config) Resizes() bool { return c.ResumeWindow >= resizeTime }

// Unsuited tells a dialer's session that its traffic does not suit a link of that size. The caller holds no
// lock of the protocol.
func (s *Session) Unsuited(size Size) { s.step(event{kind: evUnsuited, peer: peerTraits{size: size}}) }

func (m *machine) onUnsuited() {
	if l := m.active(); m.state == up && l.peer.size == m.event.peer.size && !m.event.now.Before(m.dialing.resizeAt) {
		l.unsuited = true
		m.review()
	}
}

// wantedSize returns what the links of the current round ask for; Fixed unless it is a resize.
func (m *machine) wantedSize() Size {
	switch {
	case m.dialing.task != taskResize:
		return Fixed
	case m.active().peer.size == Cramped:
		return Roomy
	}
	return Cramped
}

func (m *machine) onResizeFailed() {
	d := m.dialing
	m.active().unsuited = false
	d.resizeWait = min(max(2*d.resizeWait, resizeFirst), resizeLongest)
	d.resizeAt = m.event.now.Add(d.resizeWait)
}
