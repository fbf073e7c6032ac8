package resume

import (
	"cmp"
	"slices"
	"time"
)

// While a session is up, its dialer keeps a standby if it wants one, and moves to a better path when there is one. It
// pursues one such purpose at a time.

const (
	// A better path is tried at doubling intervals: up to upgradeAgain if the preferred kind has worked
	// before, else up to upgradeUntried.
	upgradeFirst   = 500 * time.Millisecond
	upgradeAgain   = 4 * time.Second
	upgradeUntried = time.Minute

	// afterMove is how long a standby's replacement waits. A path fails for many sessions at once, and their
	// moves should not queue behind each other's dials.
	afterMove = 100 * time.Millisecond

	// Traffic fails back to a preferred path once that has been the standby for firstSteady. The wait doubles with each
	// failback that lasts less than longestSteady.
	firstSteady   = 2 * time.Second
	longestSteady = time.Minute
)

// A purpose is a reason to get another link.
type purpose uint8

const (
	forNothing purpose = iota
	forTest            // get a standby, to test a silent link
	forStandby         // get a standby to keep
	forUpgrade         // get a link on a better path: as the standby if one is kept, or else as the active link
)

// review follows each change to the links of a session that is up.
func (m *machine) review() {
	if m.state != up {
		return
	}
	if m.dialing != nil {
		m.updateTest()
		m.updatePurpose()
		m.updateFailback()
	} else if standby := m.standby(); standby != nil && m.silentLink() != nil {
		m.do(action{kind: doPing, attempt: standby.id}) // an alarm: only the dialer decides
	}
	m.watchLink()
}

func (m *machine) keepsStandby() bool { return m.dialing.standby && !m.dialing.listener.foreign }

// seeksStandby reports whether the link that is sought is to be the standby.
func (m *machine) seeksStandby() bool {
	return m.dialing.purpose == forTest || m.keepsStandby()
}

func (m *machine) updatePurpose() {
	d := m.dialing
	if l := m.standby(); l != nil && !m.keepsStandby() && m.silentLink() == nil {
		m.drop(l, errNotNeeded)
	}
	next := m.nextPurpose()
	if next == d.purpose || next == forStandby && m.replacesStandby() {
		return
	}
	m.abandonRound(nil)
	d.purpose = next
	switch next {
	case forTest:
		m.setTimer(timerPause, backoff(1+d.standbySteps))
	case forStandby:
		pause := backoff(1 + d.standbySteps)
		if m.event.kind == evAttached && m.stats.Reconnects > 0 {
			pause = max(pause, afterMove)
		}
		m.setTimer(timerPause, pause)
	case forUpgrade:
		m.setTimer(timerPause, d.untilUpgrade(m.event.now))
	}
}

// replacesStandby reports whether a new standby is joining. The listener drops the old one then, and that may be seen
// first.
func (m *machine) replacesStandby() bool {
	return m.linkIn(linkJoining) != nil
}

// untilUpgrade returns the pause before a better path is tried. Other purposes do not restart it, or a busy session's
// false alarms would put the upgrade off for ever.
func (d *dialing) untilUpgrade(now time.Time) time.Duration {
	if d.upgradeAt.IsZero() {
		limit := upgradeUntried
		if d.rdma == rdmaWorked {
			limit = upgradeAgain
		}
		d.upgradeWait = min(max(2*d.upgradeWait, upgradeFirst), limit)
		d.upgradeAt = now.Add(d.upgradeWait)
	}
	return max(d.upgradeAt.Sub(now), minBackoff)
}

func (m *machine) nextPurpose() purpose {
	active := m.active()
	movable := active
	if m.keepsStandby() {
		movable = m.standby()
	}
	switch {
	case m.needsTest() && m.workingStandby() == nil:
		return forTest
	case movable == nil:
		return forStandby
	case !movable.silent && len(m.betterPaths(m.keepsStandby())) > 0:
		return forUpgrade
	}
	return forNothing
}

// usablePaths returns the known paths, but for those that cannot work in this process or that the listener does not serve.
func (d *dialing) usablePaths() []path {
	return slices.DeleteFunc(slices.Clone(d.known), func(p path) bool {
		unserved := p.onTCP() && p.addr == d.last.addr && d.listener.direct && !d.listener.onTCP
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

// compareKinds is negative if a is worth leaving a working link on b for: RDMA goes before TCP, and then assigned
// paths.
func (d *dialing) compareKinds(a, b path) int {
	return cmp.Or(count(a.fallback)-count(b.fallback), count(d.isAssigned(b))-count(d.isAssigned(a)))
}

// compare is negative if traffic should rather be on a than on b.
func (d *dialing) compare(a, b path) int { return cmp.Or(d.compareKinds(a, b), a.order-b.order) }

func (d *dialing) isAssigned(p path) bool {
	return d.listener.foreign || d.assignment.includes(p, d.known)
}

// compareForStandby is compare, except that a standby is of most use apart from the active link, even on TCP.
func (m *machine) compareForStandby(a, b path) int {
	inUse := m.active().path
	return cmp.Or(m.silentOn(a)-m.silentOn(b), count(a == inUse)-count(b == inUse), m.dialing.compare(a, b))
}

func (m *machine) silentOn(p path) int {
	return count(m.findLink(func(l *linkRecord) bool { return l.established() && l.silent && l.path == p }) != nil)
}

func (m *machine) onStandbyJoined() {
	d := m.dialing
	if d.purpose == forUpgrade {
		d.upgradeWait, d.upgradeAt = 0, time.Time{}
	}
	d.round, d.purpose = round{}, forNothing
	m.stopTimer(timerFailback)
}

func (m *machine) onTaskFailed() {
	d := m.dialing
	if d.purpose == forUpgrade {
		d.upgradeAt = time.Time{}
	} else {
		d.standbySteps++
	}
	d.purpose = forNothing
	m.review()
}

// loseStandby handles the failure of the standby.
func (m *machine) loseStandby(l *linkRecord, cause error) {
	if m.replacesStandby() {
		cause = errDisplaced
	}
	m.drop(l, cause)
	if d := m.dialing; d != nil {
		d.standbySteps = min(d.standbySteps+1, flapLimit)
		if m.event.now.Sub(l.since) >= steadyAfter {
			d.standbySteps = 0
		}
	}
	m.review()
}

// preferredStandby returns the standby if the user would rather have the traffic there.
func (m *machine) preferredStandby() *linkRecord {
	l := m.workingStandby()
	if l == nil || !m.keepsStandby() || m.dialing.compare(l.path, m.active().path) >= 0 {
		return nil
	}
	return l
}

func (m *machine) updateFailback() {
	switch {
	case m.preferredStandby() == nil:
		m.stopTimer(timerFailback)
	case m.timers[timerFailback] == 0:
		m.setTimer(timerFailback, min(firstSteady<<m.dialing.failbacks, longestSteady))
	}
}

// onFailbackDue pings the standby, to be sure that it still works. Its answer brings the commit.
func (m *machine) onFailbackDue() {
	l := m.preferredStandby()
	m.dialing.failbackLink = l.id
	m.do(action{kind: doPing, attempt: l.id})
	m.updateFailback()
}

func (d *dialing) noteFailbackLoss(lost *linkRecord, now time.Time) {
	switch {
	case lost.id != d.failbackLink:
	case now.Sub(lost.since) < longestSteady:
		d.failbacks = min(d.failbacks+1, flapLimit)
	default:
		d.failbacks = 0
	}
}
