package resume

import (
	"cmp"
	"slices"
	"time"
)

// While a session is up, its dialer fills the slots that it wants, and moves each to a better path when
// there is one. It has one such task at a time.

const (
	// A better path is tried at doubling intervals: up to upgradeAgain if the preferred kind has worked
	// before, else up to upgradeUntried.
	upgradeFirst   = 500 * time.Millisecond
	upgradeAgain   = 4 * time.Second
	upgradeUntried = time.Minute

	// afterMove is how long a standby's replacement waits. A path fails for many sessions at once, and their
	// moves should not queue behind each other's dials.
	afterMove = 100 * time.Millisecond

	// Traffic returns to a preferred path that has been the standby for firstSteady. That doubles with each
	// return that lasts less than longestSteady.
	firstSteady   = 2 * time.Second
	longestSteady = time.Minute
)

// A task is to get a link for a slot.
type task struct {
	kind taskKind
	slot slot
}

type taskKind uint8

const (
	taskNone    taskKind = iota
	taskRescue           // a standby, to tell whether a silent link's path or its peer is at fault
	taskFill             // an empty slot
	taskImprove          // a better path than the slot has
	taskResize           // a link of another size, on the same path
)

// review follows each change to the links of a session that is up.
func (m *machine) review() {
	if m.state != up {
		return
	}
	if m.dialing != nil {
		m.tendTrial()
		m.tendSlots()
		m.tendReturn()
	} else if standby := m.holder(standbySlot); standby != nil && m.suspect() != nil {
		m.do(action{kind: doPing, attempt: standby.id}) // an alarm: only the dialer decides
	}
	m.watchLinks()
}

// activeLimit returns how many links should be active.
func (m *machine) activeLimit() int {
	if m.dialing.home.foreign {
		return 1
	}
	return max(1, m.dialing.maxActive)
}

func (m *machine) keepsStandby() bool { return m.dialing.standby && !m.dialing.home.foreign }

func (m *machine) tendSlots() {
	d := m.dialing
	if l := m.holder(standbySlot); l != nil && !m.keepsStandby() && m.suspect() == nil {
		m.drop(l, errNotNeeded)
	}
	next := m.nextTask()
	// The listener drops a slot's link when it takes the next, and news of that may come first.
	replacing := m.findLink(func(l *linkRecord) bool { return l.state == linkJoining && l.slot == next.slot }) != nil
	if next == d.task || next.kind == taskFill && replacing {
		return
	}
	m.abandonRound(nil)
	d.task = next
	switch next.kind {
	case taskRescue:
		m.setTimer(timerPause, backoff(1+d.spareSteps))
	case taskFill:
		pause := backoff(1 + d.spareSteps)
		if next.slot == standbySlot && m.event.kind == evAttached && m.stats.Reconnects > 0 {
			pause = max(pause, afterMove)
		}
		m.setTimer(timerPause, pause)
	case taskImprove:
		m.setTimer(timerPause, d.untilImprovement(m.event.now))
	case taskResize:
		m.setTimer(timerPause, minBackoff)
	}
}

// untilImprovement returns the pause before a better path is tried. Other tasks that come between do not
// put that off, or a busy session's false alarms would for ever.
func (d *dialing) untilImprovement(now time.Time) time.Duration {
	if d.improveAt.IsZero() {
		limit := upgradeUntried
		if d.rdma == rdmaWorked {
			limit = upgradeAgain
		}
		d.upgradeWait = min(max(2*d.upgradeWait, upgradeFirst), limit)
		d.improveAt = now.Add(d.upgradeWait)
	}
	return max(d.improveAt.Sub(now), minBackoff)
}

func (m *machine) nextTask() task {
	if m.triable() != nil && m.witness() == nil {
		return task{taskRescue, standbySlot}
	}
	if l := m.active(); l.unsuited && !l.silent {
		return task{taskResize, 0}
	}
	var slots []slot
	for s := range slot(m.activeLimit()) {
		slots = append(slots, s)
	}
	if m.keepsStandby() {
		slots = append(slots, standbySlot)
	}
	for _, s := range slots {
		if m.holder(s) == nil {
			return task{taskFill, s}
		}
	}
	if m.keepsStandby() && m.activeLimit() == 1 { // the active link moves by way of the standby
		slots = slots[1:]
	}
	for i := range slots {
		s := slots[(i+m.dialing.nextToImprove)%len(slots)]
		if !m.holder(s).silent && len(m.betterPaths(s)) > 0 {
			return task{taskImprove, s}
		}
	}
	return task{}
}

// usablePaths returns the known paths, but for those that cannot work in this process or that the listener does not serve.
func (d *dialing) usablePaths() []path {
	return slices.DeleteFunc(slices.Clone(d.known), func(p path) bool {
		unserved := p.onTCP() && p.addr == d.last.addr && d.home.direct && !d.home.onTCP
		return unserved || d.rdma == rdmaImpossible && p.provider.Name() == schemeRDMA
	})
}

// betterPaths returns, best first, the paths that would serve a slot better than what it has.
func (m *machine) betterPaths(s slot) []path {
	paths := m.dialing.usablePaths()
	slices.SortStableFunc(paths, func(a, b path) int { return cmp.Or(m.compare(a, b, s), a.order-b.order) })
	if held := m.holder(s); held != nil && !held.silent {
		return slices.DeleteFunc(paths, func(p path) bool { return m.compare(p, held.path, s) >= 0 })
	}
	return paths
}

// compare is negative if a would serve a slot better than b. A standby is of most use on a path of its
// own, even on TCP. Active links spread over the paths, but take TCP only for want of RDMA.
func (m *machine) compare(a, b path, s slot) int {
	loadA, silentA := m.load(a, s)
	loadB, silentB := m.load(b, s)
	fallback := count(a.fallback) - count(b.fallback)
	if s == standbySlot {
		return cmp.Or(silentA-silentB, loadA-loadB, fallback, a.order-b.order)
	}
	return cmp.Or(fallback, loadA-loadB)
}

// load counts the active links on p, but for that of one slot, and the silent ones.
func (m *machine) load(p path, except slot) (active, silent int) {
	for _, l := range m.links {
		if l.placed() && l.path == p {
			active += count(l.state == linkActive && l.slot != except)
			silent += count(l.silent)
		}
	}
	return active, silent
}

func count(yes bool) int {
	if yes {
		return 1
	}
	return 0
}

func (m *machine) onSpareSeated() {
	d := m.dialing
	if d.task.kind == taskImprove {
		d.upgradeWait, d.improveAt = 0, time.Time{}
	}
	d.round, d.task = round{}, task{}
	m.stopTimer(timerSteady)
}

func (m *machine) onTaskFailed() {
	d := m.dialing
	switch d.task.kind {
	case taskImprove:
		d.nextToImprove++
		d.improveAt = time.Time{}
	case taskResize:
		m.onResizeFailed()
	default:
		d.spareSteps++
	}
	d.task = task{}
	m.review()
}

// loseSpare handles the failure of a link that the session can do without.
func (m *machine) loseSpare(l *linkRecord, cause error) {
	m.drop(l, cause)
	if d := m.dialing; d != nil {
		d.spareSteps = min(d.spareSteps+1, flapLimit)
		if m.event.now.Sub(l.since) >= steadyAfter {
			d.spareSteps = 0
		}
	}
	m.review()
}

// preferredStandby returns the standby if the user would rather have the traffic there.
func (m *machine) preferredStandby() *linkRecord {
	l := m.holder(standbySlot)
	if l == nil || l.silent || m.activeLimit() > 1 || !m.keepsStandby() || !l.path.before(m.active().path) {
		return nil
	}
	return l
}

func (m *machine) tendReturn() {
	switch {
	case m.preferredStandby() == nil:
		m.stopTimer(timerSteady)
	case m.timers[timerSteady] == 0:
		m.setTimer(timerSteady, min(firstSteady<<m.dialing.returns, longestSteady))
	}
}

// onSteady asks the standby whether it is still there. Its answer brings the commit.
func (m *machine) onSteady() {
	l := m.preferredStandby()
	m.dialing.returned = l.id
	m.do(action{kind: doPing, attempt: l.id})
	m.tendReturn()
}

func (d *dialing) judgeReturn(lost *linkRecord, now time.Time) {
	switch {
	case lost.id != d.returned:
	case now.Sub(lost.since) < longestSteady:
		d.returns = min(d.returns+1, flapLimit)
	default:
		d.returns = 0
	}
}
