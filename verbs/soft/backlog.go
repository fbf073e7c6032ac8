package soft

import (
	"cmp"
	"sync"

	"github.com/goxprt/xprt/verbs"
)

const defaultBacklog = 16384

type request struct {
	ep     verbs.Endpoint
	params verbs.ConnParams
}

// A backlog holds the requests of a listener that Next has not returned.
type backlog struct {
	mu      sync.Mutex
	arrived sync.Cond
	room    int
	ready   ring[request]
	closed  bool
}

func newBacklog(limit int) *backlog {
	b := &backlog{room: cmp.Or(max(limit, 0), defaultBacklog)}
	b.arrived.L = &b.mu
	return b
}

// reserve takes room for one request, if there is any. The caller then calls put or unreserve.
func (b *backlog) reserve() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.room == 0 {
		return false
	}
	b.room--
	return true
}

func (b *backlog) unreserve() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.room++
}

// put queues a request, or rejects it if the listener has closed.
func (b *backlog) put(r request) {
	b.mu.Lock()
	open := !b.closed
	if open {
		*b.ready.push() = r
		b.arrived.Signal()
	}
	b.mu.Unlock()
	if !open {
		_ = r.ep.Close() // cannot fail: it has no queue pair
	}
}

func (b *backlog) Next() (verbs.Endpoint, verbs.ConnParams, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for !b.closed && b.ready.len() == 0 {
		b.arrived.Wait()
	}
	if b.closed {
		return nil, verbs.ConnParams{}, closed("listener")
	}
	r := *b.ready.at(0)
	*b.ready.at(0) = request{}
	b.ready.pop()
	b.room++
	return r.ep, r.params, nil
}

// close ends Next and rejects the waiting requests.
func (b *backlog) close() error {
	b.mu.Lock()
	was, waiting := b.closed, b.ready
	b.closed, b.ready = true, ring[request]{}
	b.arrived.Broadcast()
	b.mu.Unlock()
	if was {
		return closed("listener")
	}
	for i := range waiting.len() {
		_ = waiting.at(i).ep.Close() // cannot fail: it has no queue pair
	}
	return nil
}
