package resume

import (
	"time"

	"github.com/goxprt/xprt/codec"
)

const (
	// maxTombstones bounds what a server remembers under churn; the oldest go first.
	maxTombstones = 1 << 16
	// minMemory is how long an ending is remembered when the resume window is shorter: the dialer's
	// window may be longer than the listener's.
	minMemory = time.Minute
)

// A tombstone is the answer for a session that has ended. It also keeps a delayed first commit
// from starting that session again.
type tombstone struct {
	verdict codec.Verdict
	state   []byte
	until   time.Time
}

// tombstones expire as others are added, so they need no timer.
type tombstones struct {
	byID  map[[16]byte]tombstone
	order [][16]byte
}

func (ts *tombstones) add(id [16]byte, t tombstone, window time.Duration) {
	now := time.Now()
	for len(ts.order) >= maxTombstones || len(ts.order) > 0 && ts.byID[ts.order[0]].until.Before(now) {
		delete(ts.byID, ts.order[0])
		ts.order = ts.order[1:]
	}
	if ts.byID == nil {
		ts.byID = make(map[[16]byte]tombstone)
	}
	t.until = now.Add(max(window, minMemory))
	ts.byID[id], ts.order = t, append(ts.order, id)
}

func (ts *tombstones) find(id [16]byte) (tombstone, bool) {
	t, ok := ts.byID[id]
	return t, ok
}
