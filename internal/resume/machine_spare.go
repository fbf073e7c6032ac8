package resume

import (
	"cmp"
	"slices"
	"time"
)

// While a session is up, its dialer keeps a standby if it wants one, and moves to a better path when there is one.
// It has one such task at a time.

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

// A task is a reason to get another link.
type task uint8

const (
	taskNone    task = iota
	taskRescue       // a standby, to tell whether a silent link's path or its peer is at fault
	taskFill         // a standby to keep
	taskImprove      // a better path for the standby if one is kept, by way of which the active link moves; else for that
)

// review follows each change to the links of a session that is up.
func (m *machine) review() {
	if m.state != up {
		return
	}
	if m.dialing != nil {
		m.tendTest()
		m.tendTask()
		m.tendReturn()
	} else if standby := m.standby(); standby != nil && m.silentLink() != nil {
		m.do(action{kind: doPing, attempt: standby.id}) // an alarm: only the dialer decides
	}
	m.watchLink()
}

func (m *machine) keepsStandby() bool { return m.dialing.standby && !m.dialing.home.foreign }

// seeksStandby reports whether the task's link is to be the standby.
func (m *machine) seeksStandby() bool {
	return m.dialing.task == taskRescue || m.keepsStandby()
}

func (m *machine) tendTask() {
	d := m.dialing
	if l := m.standby(); l != nil && !m.keepsStandby() && m.silentLink() == nil {
		m.drop(l, errNotNeeded)
	}
	next := m.nextTask()
	if next == d.task || next == taskFill && m.replacesStandby() {
		return
	}
	m.abandonRound(nil)
	d.task = next
	switch next {
	case taskRescue:
		m.setTimer(timerPause, backoff(1+d.spareSteps))
	case taskFill:
		pause := backoff(1 + d.spareSteps)
		if m.event.kind == evAttached && m.stats.Reconnects > 0 {
			pause = max(pause, afterMove)
		}
		m.setTimer(timerPause, pause)
	case taskImprove:
		m.setTimer(timerPause, d.untilImprovement(m.event.now))
	}
}

// replacesStandby reports whether the listener may have taken the next standby. News of the last one's end can come first.
func (m *machine) replacesStandby() bool {
	return m.findLink(func(l *linkRecord) bool { return l.state == linkJoining }) != nil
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
	active := m.active()
	movable := active
	if m.keepsStandby() {
		movable = m.standby()
	}
	switch {
	case m.needsTest() && m.soundStandby() == nil:
		return taskRescue
	case movable == nil:
		return taskFill
	case !movable.silent && len(m.betterPaths(m.keepsStandby())) > 0:
		return taskImprove
	}
	return taskNone
}

// usablePaths returns the known paths, but for those that cannot work in this process or that the listener does not serve.
func (d *dialing) usablePaths() []path {
	return slices.DeleteFunc(slices.Clone(d.known), func(p path) bool {
		unserved := p.onTCP() && p.addr == d.last.addr && d.home.direct && !d.home.onTCP
		return unserved || d.rdma == rdmaImpossible && p.provider.Name() == schemeRDMA
	})
}

// betterPaths returns, best first, the paths that would serve the standby, or else the active link, better than its own.
func (m *machine) betterPaths(forStandby bool) []path {
	held, compare := m.active(), m.dialing.compareKinds
	if forStandby {
		held, compare = m.standby(), m.compareForStandby
	}
	paths := m.dialing.usablePaths()
	slices.SortStableFunc(paths, func(a, b path) int { return cmp.Or(compare(a, b), a.order-b.order) })
	if held != nil && !held.silent {
		return slices.DeleteFunc(paths, func(p path) bool { return compare(p, held.path) >= 0 })
	}
	return paths
}

// compareKinds is negative if a is worth leaving a working link on b for: RDMA goes before TCP, and then a path of its own.
func (d *dialing) compareKinds(a, b path) int {
	return cmp.Or(count(a.fallback)-count(b.fallback), count(d.owns(b))-count(d.owns(a)))
}

// compare is negative if traffic should rather be on a than on b.
func (d *dialing) compare(a, b path) int { return cmp.Or(d.compareKinds(a, b), a.order-b.order) }

func (d *dialing) owns(p path) bool { return d.home.foreign || d.hand.holds(p, d.known) }

// compareForStandby is compare, except that a standby is of most use apart from the active link, even on TCP.
func (m *machine) compareForStandby(a, b path) int {
	inUse := m.active().path
	return cmp.Or(m.silentOn(a)-m.silentOn(b), count(a == inUse)-count(b == inUse), m.dialing.compare(a, b))
}

func (m *machine) silentOn(p path) int {
	return count(m.findLink(func(l *linkRecord) bool { return l.placed() && l.silent && l.path == p }) != nil)
}

func count(yes bool) int {
	if yes {
		return 1
	}
	return 0
}

func (m *machine) onSpareSeated() {
	d := m.dialing
	if d.task == taskImprove {
		d.upgradeWait, d.improveAt = 0, time.Time{}
	}
	d.round, d.task = round{}, taskNone
	m.stopTimer(timerSteady)
}

func (m *machine) onTaskFailed() {
	d := m.dialing
	if d.task == taskImprove {
		d.improveAt = time.Time{}
	} else {
		d.spareSteps++
	}
	d.task = taskNone
	m.review()
}

// loseSpare handles the failure of the standby.
func (m *machine) loseSpare(l *linkRecord, cause error) {
	if m.replacesStandby() {
		cause = errDisplaced
	}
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
	l := m.standby()
	if l == nil || l.silent || !m.keepsStandby() || m.dialing.compare(l.path, m.active().path) >= 0 {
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
