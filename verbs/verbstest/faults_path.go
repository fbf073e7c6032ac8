package verbstest

import (
	"context"
	"slices"
	"sync"
	"time"
)

// A Path is one way to a listener, which can be shaped and broken apart from the others. Its
// methods reach both ends of its links, if both use the same [Faults].
type Path struct {
	f        *Faults
	to       string
	network  network
	connects connectBlocker
}

// Path adds a path: from now on, what is dialed at addr through f reaches the listener at to.
func (f *Faults) Path(addr, to string) *Path {
	p := &Path{f: f, to: to}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.paths[addr] = p
	return p
}

// Shape gives a rate and a one-way delay to f's links, other than those on a [Path]. Each direction
// has that rate, and the links that are sending share it equally. A Send or a Write arrives delay
// after its last byte has left, and completes another delay later. A Read's bytes cross the other
// way, and a connect takes a round trip. A rate of 0 is no limit.
//
// It applies at once, to present links too. What a peer outside f posts is not shaped.
func (f *Faults) Shape(bytesPerSecond int64, delay time.Duration) {
	f.direct.Shape(bytesPerSecond, delay)
}

// Shape is [Faults.Shape] for the path's links.
func (p *Path) Shape(bytesPerSecond int64, delay time.Duration) {
	p.network.shape(max(bytesPerSecond, 0), max(delay, 0))
}

// KillLinks is [Faults.KillLinks] for the path's links.
func (p *Path) KillLinks() int { return killAll(p.among(p.f.working())) }

// BlackHole silences the path's links and leaves its connection requests unanswered, until Restore.
func (p *Path) BlackHole() {
	p.connects.block()
	for _, qp := range p.among(p.f.working()) {
		qp.blackHole()
	}
}

// Restore ends a black hole, and delivers what was held back.
func (p *Path) Restore() {
	p.connects.unblock()
	for _, qp := range p.among(p.f.all()) {
		qp.restore()
	}
}

func (p *Path) among(qps []*faultQP) []*faultQP {
	return slices.DeleteFunc(qps, func(qp *faultQP) bool { return qp.ep.path.Load() != p })
}

// cross waits while a connection request or its answer travels.
func (p *Path) cross(ctx context.Context) error {
	if delay := p.network.oneWay(); delay > 0 {
		select {
		case <-time.After(delay):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return p.connects.wait(ctx)
}

// route returns the path that a dialed address stands for, and the listener's address.
func (f *Faults) route(addr string) (*Path, string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if p := f.paths[addr]; p != nil {
		return p, p.to
	}
	return f.direct, addr
}

// A connectBlocker holds up connection requests from block until unblock.
type connectBlocker struct {
	mu        sync.Mutex
	unblocked chan struct{} // closed by unblock; nil while requests pass
}

func (b *connectBlocker) block() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.unblocked == nil {
		b.unblocked = make(chan struct{})
	}
}

func (b *connectBlocker) unblock() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.unblocked != nil {
		close(b.unblocked)
		b.unblocked = nil
	}
}

func (b *connectBlocker) wait(ctx context.Context) error {
	b.mu.Lock()
	unblocked := b.unblocked
	b.mu.Unlock()
	if unblocked == nil {
		return nil
	}
	select {
	case <-unblocked:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
