package resume

import (
	"container/list"
	"sync"
	"time"
)

const (
	// recentFor is how long a dialer remembers what it has learnt of a server or a path. A listener keeps a tombstone
	// at least as long, since the dialer's resume window may be longer than its own.
	recentFor = time.Minute
	// maxRecent bounds what is remembered under churn; the oldest go first.
	maxRecent = 1 << 16
)

// Recent is a map whose entries last for a minute. They go as others are added, so it needs no timer. The
// zero Recent is ready to use. Nothing is taken under its lock.
type Recent[K comparable, V any] struct {
	span time.Duration // replaces the minute if it is longer

	mu    sync.Mutex
	byKey map[K]*list.Element
	order list.List // of dated, oldest first
}

type dated[K, V any] struct {
	key   K
	value V
	at    time.Time
}

func (r *Recent[K, V]) fresh(e *list.Element, now time.Time) bool {
	return now.Sub(e.Value.(dated[K, V]).at).Abs() <= max(r.span, recentFor)
}

// Get returns what was lately put under key, or else the zero V.
func (r *Recent[K, V]) Get(key K, now time.Time) (value V) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if e := r.byKey[key]; e != nil && r.fresh(e, now) {
		value = e.Value.(dated[K, V]).value
	}
	return value
}

// Put replaces the value under key.
func (r *Recent[K, V]) Put(key K, value V, now time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.byKey == nil {
		r.byKey = make(map[K]*list.Element)
	}
	if old := r.byKey[key]; old != nil {
		r.order.Remove(old)
	}
	r.byKey[key] = r.order.PushBack(dated[K, V]{key, value, now})
	for r.order.Len() > maxRecent || !r.fresh(r.order.Front(), now) {
		delete(r.byKey, r.order.Remove(r.order.Front()).(dated[K, V]).key)
	}
}
