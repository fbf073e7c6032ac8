package transport

import (
	"math"
	"time"

	"github.com/goxprt/xprt/internal/resume"
)

// A dialer asks for a roomy link when it has sent heavyLoad bytes within about heavySpan. It gives that back
// when they take lightSpan.
const (
	heavyLoad = 64 << 20
	heavySpan = time.Second
	lightSpan = 10 * time.Second
)

// A gauge tells when a dialer's traffic does not suit the size of its link. Its methods take the bytes that the
// link has sent.
type gauge struct {
	size    resume.Size
	since   time.Duration // by link.Now
	heavyAt uint64        // heavyLoad more than had been sent then
}

func newGauge(size resume.Size, now time.Duration) gauge {
	if size == resume.Fixed {
		return gauge{heavyAt: math.MaxUint64}
	}
	return gauge{size: size, since: now, heavyAt: heavyLoad}
}

func (g *gauge) tooSmall(sent uint64) bool {
	if sent < g.heavyAt || g.size != resume.Cramped {
		return false
	}
	g.heavyAt = sent + heavyLoad
	return true
}

// tick reports whether the link is too large.
func (g *gauge) tick(sent uint64, now time.Duration) (tooLarge bool) {
	if g.size == resume.Cramped && now-g.since >= heavySpan || g.size == resume.Roomy && sent >= g.heavyAt {
		g.since, g.heavyAt = now, sent+heavyLoad
	}
	return g.size == resume.Roomy && now-g.since >= lightSpan
}
