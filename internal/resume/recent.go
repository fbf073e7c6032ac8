package resume

import (
	"maps"
	"sync"
	"time"
)

// recentFor is how long a dialer believes what it has learnt of a server or a path.
const recentFor = time.Minute

// Recent is a map whose entries last for a minute. They go as others are added, so it needs no timer. The
// zero Recent is ready to use. Nothing is taken under its lock.
type Recent[K comparable, V any] struct {
	mu      sync.Mutex
	entries map[K]dated[V]
	sweptAt time.Time
}

type dated[V any] struct {
	value V
	at    time.Time
}

func (d dated[V]) staleAt(now time.Time) bool { return now.Sub(d.at).Abs() > recentFor }

// Get returns what was put under key in the last minute, or else the zero V.
func (r *Recent[K, V]) Get(key K, now time.Time) (value V) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if e := r.entries[key]; !e.staleAt(now) {
		value = e.value
	}
	return value
}

// Put replaces the value under key.
func (r *Recent[K, V]) Put(key K, value V, now time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.entries == nil {
		r.entries = make(map[K]dated[V])
	}
	if now.Sub(r.sweptAt).Abs() > recentFor {
		maps.DeleteFunc(r.entries, func(_ K, e dated[V]) bool { return e.staleAt(now) })
		r.sweptAt = now
	}
	r.entries[key] = dated[V]{value, now}
}
