package resume

import (
	"container/list"
	"math"
	"sync"
	"time"

	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/verbs"
)

// An outage is the sessions whose redials have all found nothing in the same place. One of them, the
// scout, goes on dialing, and the rest sleep until it meets anything new. So a thousand sessions cost
// a host that is down, and this one, no more than a single session would.
type outage struct {
	key      outageKey
	sleepers list.List   // of *outageWait
	timer    *time.Timer // sends the next scout
}

// An outageKey is all that decides what a round of dials finds.
type outageKey struct {
	reach
	home     path
	refusals refusalState
}

// A reach is the settings that decide which paths a dialer has.
type reach struct {
	resources *link.Resources
	options   verbs.PathOptions
	timeout   time.Duration
	network   string
	target    string
}

// An outageWait is one session's part in an outage. Its fields are guarded by outages' lock.
type outageWait struct {
	key   outageKey
	alarm *time.Timer   // ends the session's pause
	place *list.Element // nil once it is woken
	scout bool
}

// outages' lock comes after that of a session. An outage is listed while it has sleepers.
var outages = struct {
	sync.Mutex
	byKey map[outageKey]*outage
}{byKey: make(map[outageKey]*outage)}

func (s *Session) outageKeyLocked() outageKey {
	d := s.machine.dialing
	return outageKey{s.reachLocked(), d.home.route(d.home.decisive), d.evidence.refusals}
}

func (s *Session) reachLocked() reach {
	return reach{s.resources, s.cfg.pathOptions(), s.cfg.HandshakeTimeout, s.cfg.Network, s.dialer.target}
}

// awaitOutage starts a pause that ends with a call of wake. A session that is alone gets the pause that
// it asks for.
func (d *dialer) awaitOutage(key outageKey, pause time.Duration, wake func()) *time.Timer {
	outages.Lock()
	defer outages.Unlock()
	last := d.wait
	wasScout := last != nil && last.scout && last.key == key
	if !wasScout {
		d.endWaitLocked()
	}
	o := outages.byKey[key]
	switch {
	case o == nil:
		o = &outage{key: key}
		o.timer = time.AfterFunc(pause, o.sendScout)
		outages.byKey[key] = o
	case wasScout:
		o.timer.Reset(pause)
	}
	d.wait = &outageWait{key: key, alarm: time.AfterFunc(math.MaxInt64, wake)}
	d.wait.place = o.sleepers.PushBack(d.wait)
	return d.wait.alarm
}

// sendScout wakes the latest sleeper. That is mostly the last scout, whose back-off thus sets the pace.
func (o *outage) sendScout() {
	outages.Lock()
	defer outages.Unlock()
	if o.sleepers.Len() > 0 {
		o.timer.Reset(maxBackoff) // a scout on a silent path is long in coming back
		w := o.sleepers.Back().Value.(*outageWait)
		w.scout = true
		o.wakeLocked(w)
	}
}

func (o *outage) wakeLocked(w *outageWait) {
	o.removeLocked(w)
	w.alarm.Reset(0)
}

func (o *outage) removeLocked(w *outageWait) {
	o.sleepers.Remove(w.place)
	w.place = nil
	if o.sleepers.Len() == 0 {
		o.timer.Stop()
		delete(outages.byKey, o.key)
	}
}

// endWait takes a session out of its outage, if it is in one. From a scout that is news for all.
func (d *dialer) endWait() {
	if d.wait != nil {
		outages.Lock()
		defer outages.Unlock()
		d.endWaitLocked()
	}
}

func (d *dialer) endWaitLocked() {
	w := d.wait
	d.wait = nil
	if w == nil {
		return
	}
	o := outages.byKey[w.key]
	if w.place != nil {
		o.removeLocked(w)
	}
	for w.scout && o != nil && o.sleepers.Len() > 0 {
		o.wakeLocked(o.sleepers.Front().Value.(*outageWait))
	}
}
