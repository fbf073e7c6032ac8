package resume

import (
	"cmp"
	"sync"
	"time"

	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/verbs"
)

// A destination is what the sessions that dial one address know in common, for as long as there are any: the timing of
// its paths, who redials for all in an [outage], and who tests a path for all in a [silence].
type destination struct {
	key   destinationKey
	holds int // guarded by destinations' lock

	timings Recent[path, timing]

	mu       sync.Mutex // comes after the lock of a session
	outages  map[outageKey]*outage
	silences map[silenceKey]*silence
}

// A destinationKey is the settings that decide which paths a dialer has.
type destinationKey struct {
	resources *link.Resources
	options   verbs.PathOptions
	timeout   time.Duration
	network   string
	target    string // the addresses as the user wrote them
}

var destinations = struct {
	sync.Mutex
	byKey map[destinationKey]*destination
}{byKey: make(map[destinationKey]*destination)}

func holdDestination(key destinationKey) *destination {
	destinations.Lock()
	defer destinations.Unlock()
	d := destinations.byKey[key]
	if d == nil {
		d = &destination{key: key, outages: make(map[outageKey]*outage), silences: make(map[silenceKey]*silence)}
		destinations.byKey[key] = d
	}
	d.holds++
	return d
}

func (d *destination) release() {
	destinations.Lock()
	defer destinations.Unlock()
	if d.holds--; d.holds == 0 {
		delete(destinations.byKey, d.key)
	}
}

// A timing is what has been measured of a path, at best: a handshake in a crowd mostly measures the crowd.
type timing struct {
	roundTrip time.Duration
	pace      time.Duration // what a probe's [link.MaxZeros] bytes add to that; 0 if none has been timed
	doublings int           // of the wait for bulk data, since the pace has proved too hopeful
}

// measure takes the round trip of c's last exchange, and that of its probe, and updates c's timing. Of two that race, either may stay.
func (d *destination) measure(c *candidate, roundTrip time.Duration, now time.Time) {
	known := d.timings.Get(c.path, now)
	t := known
	t.roundTrip = min(cmp.Or(t.roundTrip, roundTrip), roundTrip)
	if c.probed.bytes > 0 {
		pace := max(c.probed.took-t.roundTrip, 1) * link.MaxZeros / time.Duration(c.probed.bytes)
		t.pace, c.probed.bytes = min(cmp.Or(t.pace, pace), pace), 0
	}
	if t != known {
		d.timings.Put(c.path, t, now)
	}
	t.pace = cmp.Or(t.pace, c.timing.pace)
	c.timing = t
}

// distrust follows a verdict on p. The path may only have become slower, so it is measured afresh.
func (d *destination) distrust(p path, double bool, now time.Time) {
	d.timings.Put(p, timing{doublings: d.timings.Get(p, now).doublings + count(double)}, now)
}
