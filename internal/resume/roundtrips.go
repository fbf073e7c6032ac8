package resume

import (
	"maps"
	"sync"
	"time"
)

// roundTripLife is how long a path's best round trip stands against slower ones. Its route may change.
const roundTripLife = time.Minute

// roundTrips has the best recent round trip of each path that this process dials. A session has only its
// handshakes to measure by, and one made in a crowd mostly measures the crowd.
var roundTrips roundTripTable

// A roundTripTable's lock comes after that of a session.
type roundTripTable struct {
	mu      sync.Mutex
	best    map[path]roundTripSample
	sweptAt time.Time
}

type roundTripSample struct {
	took time.Duration
	at   time.Time
}

// note takes a measurement on p, and returns the best.
func (t *roundTripTable) note(p path, took time.Duration, now time.Time) time.Duration {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.best == nil {
		t.best = make(map[path]roundTripSample)
	}
	stale := func(_ path, s roundTripSample) bool { return now.Sub(s.at).Abs() > roundTripLife }
	if now.Sub(t.sweptAt).Abs() > roundTripLife {
		maps.DeleteFunc(t.best, stale)
		t.sweptAt = now
	}
	if s, ok := t.best[p]; ok && s.took < took && !stale(p, s) {
		return s.took
	}
	t.best[p] = roundTripSample{took, now}
	return took
}
