//go:build linux && cgo

package ibv

import (
	"context"
	"net/netip"
	"sync"
)

// A semaphore limits the goroutines inside calls that may sleep in the kernel. Each such call takes a
// thread, which Go keeps for ever, so a storm of reconnects would otherwise leave a thread for each
// connection.
//
// To avoid deadlock, a goroutine acquires it before taking any lock, and never twice. Event readers
// never acquire it, since its holders may be waiting for them.
type semaphore chan struct{}

var (
	// control is for most calls off the data path.
	control = make(semaphore, 8)
	// slowCloses is for closing an iWARP connection whose connect is unanswered. That waits for TCP to
	// give up, and must not hold up other connections.
	slowCloses = make(semaphore, 32)
)

func (s semaphore) acquire() semaphore {
	s <- struct{}{}
	return s
}

func (s semaphore) release() { <-s }

const (
	maxDials        = 32
	maxDialsPerHost = 4
)

var dialing = newDialLimiter()

// A dialLimiter limits the iWARP connects in progress. On siw one blocks until TCP has connected or
// given up, which takes two minutes and cannot be cancelled. So a dead host must not be able to use up
// the whole limit.
type dialLimiter struct {
	all semaphore

	mu    sync.Mutex
	hosts map[netip.Addr]*hostDials
}

type hostDials struct {
	sem   semaphore
	users int // connects in progress or waiting; guarded by the limiter's mu
}

func newDialLimiter() *dialLimiter {
	return &dialLimiter{all: make(semaphore, maxDials), hosts: map[netip.Addr]*hostDials{}}
}

// do calls connect once the limits allow it, unless ctx ends first.
func (l *dialLimiter) do(ctx context.Context, host netip.Addr, connect func()) {
	h := l.joinHost(host)
	defer l.leaveHost(host, h)
	// The host's semaphore comes first, so that connects waiting for a dead host do not hold the
	// shared one.
	for _, t := range [...]semaphore{h.sem, l.all} {
		select {
		case t <- struct{}{}:
			defer t.release()
		case <-ctx.Done():
			return
		}
	}
	connect()
}

func (l *dialLimiter) joinHost(host netip.Addr) *hostDials {
	l.mu.Lock()
	defer l.mu.Unlock()
	h := l.hosts[host]
	if h == nil {
		h = &hostDials{sem: make(semaphore, maxDialsPerHost)}
		l.hosts[host] = h
	}
	h.users++
	return h
}

func (l *dialLimiter) leaveHost(host netip.Addr, h *hostDials) {
	l.mu.Lock()
	defer l.mu.Unlock()
	h.users--
	if h.users == 0 {
		delete(l.hosts, host)
	}
}
