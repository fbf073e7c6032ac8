package resume

import (
	"cmp"
	"container/list"
	"maps"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/verbs"
)

// A destination is what the sessions that dial one address know in common: the timing of its paths, which session
// redials for all in an [outage], and which tests a path for all in a [silence]. It lives as long as any of them.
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

// A timing is the best that has been measured of a path. Worse figures mostly show how busy the two hosts were.
type timing struct {
	roundTrip time.Duration
	probeTime time.Duration // what a probe's [link.MaxZeros] bytes add to the round trip; 0 if none has been timed
	doublings int           // how often the wait for bulk data has doubled, because probeTime proved too short
}

// measure adds the round trip of c's last exchange, and its probe, to the timing of its path, and updates c's copy. If
// two calls race, either result may stay.
func (d *destination) measure(c *candidate, roundTrip time.Duration, now time.Time) {
	known := d.timings.Get(c.path, now)
	t := known
	t.roundTrip = min(cmp.Or(t.roundTrip, roundTrip), roundTrip)
	if c.probed.bytes > 0 {
		probeTime := max(c.probed.took-t.roundTrip, 1) * link.MaxZeros / time.Duration(c.probed.bytes)
		t.probeTime, c.probed.bytes = min(cmp.Or(t.probeTime, probeTime), probeTime), 0
	}
	if t != known {
		d.timings.Put(c.path, t, now)
	}
	t.probeTime = cmp.Or(t.probeTime, c.timing.probeTime)
	c.timing = t
}

// resetTiming follows a test that p has failed. The path may only have become slower, so it is measured afresh.
func (d *destination) resetTiming(p path, double bool, now time.Time) {
	d.timings.Put(p, timing{doublings: d.timings.Get(p, now).doublings + count(double)}, now)
}

// An outage is the sessions of a destination whose redials have all failed in the same way. One of them, the leader,
// goes on dialing, and the rest sleep until it gets a different result. So a thousand sessions cost both hosts no more
// than one would. The destination lists an outage while it has sleepers.
type outage struct {
	sleepers list.List   // of *outageWait
	timer    *time.Timer // wakes the next leader
}

// Sessions of a destination with the same outageKey get the same result from a round of dials.
type outageKey struct {
	decisive path
	refusals refusalState
}

// An outageWait is one session's part in an outage. The destination's lock guards it.
type outageWait struct {
	key     outageKey
	alarm   *time.Timer   // ends the session's pause
	element *list.Element // nil once it is woken
	leader  bool
}

// awaitOutage starts a pause that ends with a call of wake. A session that is alone gets the pause that it asks for.
// last is its previous wait, or nil.
func (d *destination) awaitOutage(last *outageWait, key outageKey, pause time.Duration, wake func()) *outageWait {
	wasLeader := d.endWait(last, key)
	d.mu.Lock()
	defer d.mu.Unlock()
	o := d.outages[key]
	switch {
	case o == nil:
		o = new(outage)
		o.timer = time.AfterFunc(pause, func() { d.wakeLeader(o) })
		d.outages[key] = o
	case wasLeader:
		o.timer.Reset(pause)
	}
	w := &outageWait{key: key, alarm: time.AfterFunc(math.MaxInt64, wake)}
	w.element = o.sleepers.PushBack(w)
	return w
}

// wakeLeader wakes the latest sleeper. That is usually the last leader, so its back-off applies to all.
func (d *destination) wakeLeader(o *outage) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if o.sleepers.Len() > 0 {
		o.timer.Reset(maxBackoff) // a leader that dials a silent path may not be back for long
		w := o.sleepers.Back().Value.(*outageWait)
		w.leader = true
		d.removeLocked(w)
		w.alarm.Reset(0)
	}
}

func (d *destination) removeLocked(w *outageWait) {
	o := d.outages[w.key]
	o.sleepers.Remove(w.element)
	w.element = nil
	if o.sleepers.Len() == 0 {
		o.timer.Stop()
		delete(d.outages, w.key)
	}
}

// endWait ends w, which may be nil, and reports whether it was a leader's that has got the same result again. If a
// leader has got any other result, all sleepers are woken.
func (d *destination) endWait(w *outageWait, found outageKey) (same bool) {
	if w == nil {
		return false
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if w.element != nil {
		d.removeLocked(w)
	}
	for w.leader && w.key != found && d.outages[w.key] != nil {
		next := d.outages[w.key].sleepers.Front().Value.(*outageWait)
		d.removeLocked(next)
		next.alarm.Reset(0)
	}
	return w.leader && w.key == found
}

// A silence is the links of a destination that are silent on one path. A path fails for many sessions at once, and a
// test for each would keep them all waiting. So the first link is tested, and the others wait a while for the result.
type silence struct {
	key    silenceKey
	heard  int                // how many of its links have spoken again
	links  map[*candidate]int // each with the value of heard when it fell silent
	tested *candidate         // nil if it has gone, or another has spoken since it fell silent
}

// Sessions with the same silenceKey would make the same test.
type silenceKey struct {
	path       path
	otherLinks bool   // the session has a standby or siblings
	listener   uint16 // its instance, since one address may lead to several
}

// noteSilent lists a link that has fallen silent, and reports whether another is being tested for it. The lock of
// c's session is held here and below.
func (d *destination) noteSilent(c *candidate, key silenceKey) (pathUnderTest bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	s := d.silences[key]
	if s == nil {
		s = &silence{key: key, links: make(map[*candidate]int)}
		d.silences[key] = s
	}
	c.silence, s.links[c] = s, s.heard
	if s.tested == nil {
		s.tested = c
	}
	return s.tested != c
}

// endSilence follows the next arrival on c, or its end. An arrival shows that the path has worked, so a test of a link
// that fell silent before it proves nothing for others.
func (d *destination) endSilence(c *candidate, heard bool) {
	s := c.silence
	if s == nil {
		return
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	c.silence = nil
	delete(s.links, c)
	s.heard += count(heard)
	if heard || s.tested == c {
		s.tested = nil
	}
	if len(s.links) == 0 {
		delete(d.silences, s.key)
	}
}

// silentBeside returns how many other links are silent on c's path.
func (d *destination) silentBeside(c *candidate) int {
	if c.silence == nil {
		return 0
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	return len(c.silence.links) - 1
}

// linksOnFailedPath returns the links that are to leave c's path, now that c's test has found it at fault.
func (d *destination) linksOnFailedPath(c *candidate) []*candidate {
	d.mu.Lock()
	defer d.mu.Unlock()
	if s := c.silence; s != nil && s.links[c] == s.heard {
		return slices.Collect(maps.Keys(s.links))
	}
	return nil
}
