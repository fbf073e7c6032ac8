package resume

import (
	"container/list"
	"math"
	"time"
)

// An outage is the sessions of a destination whose redials have all found nothing in the same place. One of them, the
// prober, goes on dialing, and the rest sleep until it meets anything new. So a thousand sessions cost
// a host that is down, and this one, no more than a single session would. It is listed while it has sleepers.
type outage struct {
	sleepers list.List   // of *outageWait
	timer    *time.Timer // wakes the next prober
}

// An outageKey is all else that decides what a round of dials finds.
type outageKey struct {
	home     path
	refusals refusalState
}

// An outageWait is one session's part in an outage. The destination's lock guards it.
type outageWait struct {
	key    outageKey
	alarm  *time.Timer   // ends the session's pause
	place  *list.Element // nil once it is woken
	prober bool
}

// awaitOutage starts a pause that ends with a call of wake. A session that is alone gets the pause that it asks for.
// last is its previous wait, or nil.
func (d *destination) awaitOutage(last *outageWait, key outageKey, pause time.Duration, wake func()) *outageWait {
	wasProber := d.endWait(last, key)
	d.mu.Lock()
	defer d.mu.Unlock()
	o := d.outages[key]
	switch {
	case o == nil:
		o = new(outage)
		o.timer = time.AfterFunc(pause, func() { d.wakeProber(o) })
		d.outages[key] = o
	case wasProber:
		o.timer.Reset(pause)
	}
	w := &outageWait{key: key, alarm: time.AfterFunc(math.MaxInt64, wake)}
	w.place = o.sleepers.PushBack(w)
	return w
}

// wakeProber wakes the latest sleeper. That is mostly the last prober, whose back-off thus sets the pace.
func (d *destination) wakeProber(o *outage) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if o.sleepers.Len() > 0 {
		o.timer.Reset(maxBackoff) // a prober on a silent path is long in coming back
		w := o.sleepers.Back().Value.(*outageWait)
		w.prober = true
		d.removeLocked(w)
		w.alarm.Reset(0)
	}
}

func (d *destination) removeLocked(w *outageWait) {
	o := d.outages[w.key]
	o.sleepers.Remove(w.place)
	w.place = nil
	if o.sleepers.Len() == 0 {
		o.timer.Stop()
		delete(d.outages, w.key)
	}
}

// endWait ends w, which may be nil, and reports whether it was a prober's that has found the same again. Whatever else a prober
// has found is news for all.
func (d *destination) endWait(w *outageWait, found outageKey) (same bool) {
	if w == nil {
		return false
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if w.place != nil {
		d.removeLocked(w)
	}
	for w.prober && w.key != found && d.outages[w.key] != nil {
		next := d.outages[w.key].sleepers.Front().Value.(*outageWait)
		d.removeLocked(next)
		next.alarm.Reset(0)
	}
	return w.prober && w.key == found
}
