package link

import (
	"context"
	"sync"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/verbs"
)

// A Set is the resources that a group of links share, on whichever devices they come to use: all
// the links of a listener, or all dialed links with one Config.
//
// Whatever may need a link holds the set, also between links, and a domain keeps one kit for each
// hold. So a reconnect finds its buffers registered, and a listener's own hold is a spare.
type Set struct {
	cfg   Config
	key   dialKey // zero unless listed in dialSets
	holds atomic.Int32

	mu      sync.Mutex
	domains map[verbs.Device]*Domain
}

type dialKey struct {
	cfg      Config
	provider verbs.Provider
}

var dialSets struct {
	sync.Mutex
	byKey map[dialKey]*Set
}

// NewSet returns a set of the caller's own, held once.
func NewSet(cfg Config) *Set {
	s := &Set{cfg: cfg, domains: make(map[verbs.Device]*Domain)}
	s.holds.Store(1)
	return s
}

// DialSet returns the process's set for dialers that have cfg and prefer p, and holds it. Dialers
// on other providers do not share it, or they would keep p's idle resources alive.
func DialSet(cfg Config, p verbs.Provider) *Set {
	dialSets.Lock()
	defer dialSets.Unlock()
	key := dialKey{cfg, p}
	if s := dialSets.byKey[key]; s != nil {
		s.Hold()
		return s
	}
	if dialSets.byKey == nil {
		dialSets.byKey = make(map[dialKey]*Set)
	}
	s := NewSet(cfg)
	s.key, dialSets.byKey[key] = key, s
	return s
}

// Hold adds a hold to a set that is held. It does not block.
func (s *Set) Hold() { s.holds.Inc() }

// Release ends a hold and frees what was kept for it. After the last, each domain goes with its
// last link. It may block on the device, so it is not for handlers.
func (s *Set) Release() {
	dialSets.Lock()
	last := s.holds.Dec() == 0
	if last {
		delete(dialSets.byKey, s.key)
	}
	dialSets.Unlock()

	s.mu.Lock()
	domains := make([]*Domain, 0, len(s.domains))
	for _, d := range s.domains {
		d.Hold()
		domains = append(domains, d)
	}
	s.mu.Unlock()
	for _, d := range domains {
		if last {
			s.drop(d)
		} else {
			d.trimKits()
		}
		d.Release()
	}
}

// drop gives up the set's own hold on d, so that no new link uses it.
func (s *Set) drop(d *Domain) {
	s.mu.Lock()
	listed := s.domains[d.device] == d
	if listed {
		delete(s.domains, d.device)
	}
	s.mu.Unlock()
	if listed {
		d.Release()
	}
}

// domain returns the working domain for dev, held.
func (s *Set) domain(dev verbs.Device) (*Domain, error) {
	for {
		s.mu.Lock()
		d := s.domains[dev]
		if d == nil {
			var err error
			if d, err = newDomain(s, dev); err != nil {
				s.mu.Unlock()
				return nil, err
			}
			s.domains[dev] = d
		} else if d.err.Load() != nil {
			s.mu.Unlock()
			s.drop(d)
			continue
		}
		d.Hold()
		s.mu.Unlock()
		return d, nil
	}
}

// A Role says what a link is for, which decides where its buffers come from.
type Role uint8

// Roles of a link.
const (
	Dialed   Role = iota
	Accepted      // for a new peer
	Resumed       // accepted, for a peer whose last link may still be draining
)

// Open prepares a link on ep, with its receives posted. The caller holds the set. On success the
// link owns ep, and the caller must go on to Connect or Accept; on an error ep is untouched.
func (s *Set) Open(ctx context.Context, ep verbs.Endpoint, role Role, h Handler) (*Link, error) {
	d, err := s.domain(ep.Device())
	if err != nil {
		return nil, err
	}
	l := &Link{
		dom: d, handler: h, ep: ep, epoch: d.epochs.Inc(), accepted: role != Dialed,
		local: ep.LocalAddr(), remote: ep.RemoteAddr(),
		ready: make(chan struct{}), progress: make(chan struct{}, 1),
		unlisted: make(chan struct{}), done: make(chan struct{}),
	}
	if err = d.equip(ctx, l, role); err == nil {
		err = l.start()
	}
	if err != nil {
		d.recycle(l)
		d.Release()
		return nil, err
	}
	return l, nil
}
