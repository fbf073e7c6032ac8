//go:build linux && cgo

package ibv

import (
	"context"
	"net/netip"
	"sync"
)

const (
	maxDials        = 32
	maxDialsPerHost = 4
)

var dialing = newDialLimiter()

// A dialLimiter is the turnstile of iWARP connects. On siw one lasts until TCP has connected or given
// up, which takes two minutes and cannot be cancelled, so no host may have more than a few places.
type dialLimiter struct {
	all turnstile

	mu    sync.Mutex
	hosts map[netip.Addr]*hostDials
}

type hostDials struct {
	places turnstile
	users  int // inside or waiting; guarded by the limiter's mu
}

func newDialLimiter() *dialLimiter {
	return &dialLimiter{all: make(turnstile, maxDials), hosts: map[netip.Addr]*hostDials{}}
}

// do calls connect once there is a place for it, unless ctx ends first.
func (l *dialLimiter) do(ctx context.Context, host netip.Addr, connect func()) {
	h := l.join(host)
	defer l.part(host, h)
	// The host's place comes first, so that those who wait for a dead host hold none of the shared ones.
	for _, t := range [...]turnstile{h.places, l.all} {
		select {
		case t <- struct{}{}:
			defer t.leave()
		case <-ctx.Done():
			return
		}
	}
	connect()
}

func (l *dialLimiter) join(host netip.Addr) *hostDials {
	l.mu.Lock()
	defer l.mu.Unlock()
	h := l.hosts[host]
	if h == nil {
		h = &hostDials{places: make(turnstile, maxDialsPerHost)}
		l.hosts[host] = h
	}
	h.users++
	return h
}

func (l *dialLimiter) part(host netip.Addr, h *hostDials) {
	l.mu.Lock()
	defer l.mu.Unlock()
	h.users--
	if h.users == 0 {
		delete(l.hosts, host)
	}
}
