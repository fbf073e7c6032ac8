package link

import (
	"context"
	"sync"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/verbs"
)

// Resources are what a group of links share, on whichever devices they come to use: all the links of a listener, or all
// dialed links with one Config.
//
// A session holds them, also between links, and a domain keeps one link's buffers for each hold. So a reconnect finds
// its buffers registered. A listener has a hold of its own, which keeps a spare set.
type Resources struct {
	cfg     Config
	key     dialKey // zero unless listed in dialers
	holds   atomic.Int32
	monitor monitor

	mu      sync.Mutex
	domains map[verbs.Device]*Domain
}

type dialKey struct {
	cfg      Config
	provider verbs.Provider
}

var dialers = struct {
	sync.Mutex
	byKey map[dialKey]*Resources
}{byKey: make(map[dialKey]*Resources)}

// NewResources returns resources of the caller's own, held once.
func NewResources(cfg Config) *Resources {
	r := &Resources{cfg: cfg, domains: make(map[verbs.Device]*Domain)}
	r.holds.Store(1)
	return r
}

// DialResources returns, held, the resources of the process's dialers that have cfg and prefer p. Dialers on other
// providers get others, or they would keep p's idle resources alive. Private resources are always new.
func DialResources(cfg Config, p verbs.Provider) *Resources {
	if cfg.Private {
		return NewResources(cfg)
	}
	dialers.Lock()
	defer dialers.Unlock()
	key := dialKey{cfg, p}
	if r := dialers.byKey[key]; r != nil {
		r.Hold()
		return r
	}
	r := NewResources(cfg)
	r.key, dialers.byKey[key] = key, r
	return r
}

// Hold adds a hold to resources that are held. It does not block.
func (r *Resources) Hold() { r.holds.Inc() }

// Release ends a hold, and frees the buffers that were kept for it within a second. After the last hold, each domain
// goes with its last link. It may block on the device, so it is not for handlers.
func (r *Resources) Release() {
	dialers.Lock()
	last := r.holds.Dec() == 0
	if last {
		delete(dialers.byKey, r.key)
	}
	dialers.Unlock()

	r.mu.Lock()
	domains := make([]*Domain, 0, len(r.domains))
	for _, d := range r.domains {
		d.Hold()
		domains = append(domains, d)
	}
	r.mu.Unlock()
	for _, d := range domains {
		if last {
			r.drop(d)
		} else {
			d.trimBuffers(d.spareBuffers())
		}
		d.Release()
	}
}

// drop gives up the resources' own hold on d, so that no new link uses it.
func (r *Resources) drop(d *Domain) {
	r.mu.Lock()
	listed := r.domains[d.device] == d
	if listed {
		delete(r.domains, d.device)
	}
	r.mu.Unlock()
	if listed {
		d.Release()
	}
}

// domain returns the working domain for dev, held.
func (r *Resources) domain(dev verbs.Device) (*Domain, error) {
	for {
		r.mu.Lock()
		d := r.domains[dev]
		if d == nil {
			var err error
			if d, err = newDomain(r, dev); err != nil {
				r.mu.Unlock()
				return nil, err
			}
			r.domains[dev] = d
		} else if d.err.Load() != nil {
			r.mu.Unlock()
			r.drop(d)
			continue
		}
		d.Hold()
		r.mu.Unlock()
		return d, nil
	}
}

// A Role says what a link is for, which decides where its buffers come from.
type Role uint8

// Roles of a link.
const (
	Dialed          Role = iota
	Accepted             // for a new peer
	AcceptedForeign      // likewise, for one that cannot be served from an SRQ
	Resumed              // accepted, for a peer whose last link may still be draining
	Redialed             // dialed, in place of a link that was lost
)

func (r Role) isNew() bool { return r != Resumed && r != Redialed }
func (r Role) dials() bool { return r == Dialed || r == Redialed }

// Open prepares a link on ep, with its receives posted. The caller holds r. On success the
// link owns ep, and the caller must go on to Connect or Accept; after an error ep can only be
// rejected or closed.
func (r *Resources) Open(ctx context.Context, ep verbs.Endpoint, role Role, h Handler) (*Link, error) {
	d, err := r.domain(ep.Device())
	if err != nil {
		return nil, err
	}
	l := &Link{
		dom: d, handler: h, ep: ep, epoch: d.epochs.Inc(), accepted: !role.dials(),
		local: ep.LocalAddr(), remote: ep.RemoteAddr(),
		ready: make(chan struct{}), progress: make(chan struct{}, 1),
		unlisted: make(chan struct{}), done: make(chan struct{}),
	}
	if err = d.equip(ctx, l, role); err == nil {
		err = l.createQP()
	}
	if err != nil {
		close(l.ready) // for a teardown that an early event has started
		d.recycle(l)
		d.Release()
		return nil, err
	}
	l.start()
	return l, nil
}
