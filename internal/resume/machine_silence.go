package resume

import (
	"cmp"
	"math"
	"time"

	"github.com/goxprt/xprt/internal/link"
)

// A link that owes an answer and is silent may be dead, or slow, or its peer may be paused. So the dialer asks on another
// link how much the peer has received. It leaves the silent one only when two answers give the same count, the second is prompt,
// and what is on the link has had time to cross between them. A peer that is paused or overloaded is silent or slow on both.

const (
	// The least time-outs of a link. With a standby or siblings a false alarm is cheap, so the floor is lower. It is
	// also at least floorTrips round trips.
	floorWithOthers = 4 * time.Millisecond
	floorAlone      = 50 * time.Millisecond
	floorTrips      = 4
	// answerLimit is how long the other link may take before it counts as silent itself.
	answerLimit = time.Second
	// A silent link waits this many time-outs for another session's test of its path; see [silence].
	otherTestTimeouts = 8
)

// A pathTest asks the listener, on another link, what has arrived on the active link, which is silent.
type pathTest struct {
	other   attempt       // the link on which it asks
	askedAt time.Time     // zero unless an answer is owed
	prompt  time.Duration // the most that the next answer may take; 0 before the first
	arrived uint64        // the count in the last answer
	since   time.Time     // when an answer first gave that count
}

// A flow is one direction of a link, in bytes.
type flow struct {
	arrived uint64
	pending uint64 // sent, and not known to have arrived
}

// A report is what the two ends know of the active link.
type report struct {
	out, in flow
	sharers int // other links that are silent on its path
}

func (m *machine) hasOtherLinks() bool {
	return m.dialing.standby || m.dialing.assignment.hasSiblings()
}

// floor returns the least time-out of the session's links, whatever their paths.
func (m *machine) floor() time.Duration {
	if m.dialing == nil || m.hasOtherLinks() {
		return floorWithOthers
	}
	return floorAlone
}

// watchLink has the active link watched for silence, if there is another link or path to move to.
func (m *machine) watchLink() {
	l, watch := m.active(), m.standby() != nil
	if d := m.dialing; d != nil {
		watch = !d.listener.foreign && (m.hasOtherLinks() || len(d.usablePaths()) > 1)
	}
	var floor time.Duration
	if watch {
		floor = max(m.floor(), floorTrips*l.timing.roundTrip)
	}
	if l.floor != floor {
		l.floor = floor
		m.do(action{kind: doWatch, attempt: l.id, after: floor})
	}
}

// needsProbeTime reports whether a first link is probed only to time it, which later tells a slow path from a silent
// one. A link on the TCP fallback has nowhere better to go. After a failed round the probe is skipped, so that it
// cannot fail the dial.
func (m *machine) needsProbeTime(l *linkRecord) bool {
	d := m.dialing
	mayMove := m.hasOtherLinks() || len(d.known) > 1 && !l.path.fallback
	return m.state == connecting && mayMove && l.timing.probeTime == 0 && d.failedRounds == 0
}

// onSilenceEvent takes evSilent, evHeard, evReport, evPathFailed and evAlarm.
func (m *machine) onSilenceEvent(l *linkRecord) {
	d, ev := m.dialing, m.event
	switch {
	case m.state != up, d == nil && l.state == linkStandby:
	case d == nil:
		l.silent = ev.kind == evSilent
		m.review()
	case ev.kind == evAlarm:
		m.do(action{kind: doForcePing, attempt: m.active().id})
	case ev.kind == evSilent:
		if ev.pathUnderTest && m.silentLink() == nil {
			m.setTimer(timerOtherTest, otherTestTimeouts*ev.timeout)
		}
		l.silent, l.timeout, d.standbySteps = true, ev.timeout, 0
		m.review()
	case ev.kind == evPathFailed:
		if l == m.silentLink() {
			m.lose(l, errPathSilent)
		}
	case l.id == d.test.other:
		if !d.test.askedAt.IsZero() {
			m.onReport(&ev.report)
		}
	case l.id == d.failbackLink && l == m.preferredStandby():
		m.commit(l)
	default:
		l.silent = false
		m.review()
	}
}

// silentLink returns the active link, if it is silent.
func (m *machine) silentLink() *linkRecord {
	return m.findLink(func(l *linkRecord) bool { return l.state == linkActive && l.silent })
}

// needsTest reports whether the active link is silent, and waits for no other session's test.
func (m *machine) needsTest() bool { return m.silentLink() != nil && m.timers[timerOtherTest] == 0 }

// workingStandby returns the standby, unless it is silent.
func (m *machine) workingStandby() *linkRecord {
	return m.findLink(func(l *linkRecord) bool { return l.state == linkStandby && !l.silent })
}

// updateTest ends a test that has lost either of its links, and starts one that is due.
func (m *machine) updateTest() {
	t, silent, other := &m.dialing.test, m.silentLink(), m.workingStandby()
	if silent != nil && other != nil && t.other == other.id {
		return
	}
	*t = pathTest{}
	m.stopTimer(timerTest)
	if silent == nil {
		m.stopTimer(timerOtherTest)
	}
	if m.needsTest() && other != nil {
		t.other = other.id
		m.ask()
	}
}

func (m *machine) ask() {
	t := &m.dialing.test
	t.askedAt = m.event.now
	m.do(action{kind: doPing, attempt: t.other})
	m.setTimer(timerTest, answerLimit+t.prompt)
}

func (m *machine) onTestTimer() {
	t := &m.dialing.test
	if t.askedAt.IsZero() {
		m.ask()
		return
	}
	m.link(t.other).silent = true
	m.review()
}

// onReport leaves the silent link if the answer shows that its path is at fault, and otherwise plans the next question.
// A slow answer shows a slow peer, so the next question waits as long again.
func (m *machine) onReport(r *report) {
	t, now := &m.dialing.test, m.event.now
	l, took := m.active(), now.Sub(t.askedAt)
	if t.prompt == 0 || r.out.arrived != t.arrived {
		t.arrived, t.since = r.out.arrived, now
	}
	least := max(m.floor(), l.timeout/2) // the peer is awake, so its answer has only the way back to make
	if left := t.since.Add(r.crossingTime(l.timing, t.since.Sub(l.since), least)).Sub(now); left > 0 || took > t.prompt {
		t.askedAt, t.prompt = time.Time{}, max(least, min(2*took, answerLimit))
		m.setTimer(timerTest, max(left, least, min(took, answerLimit)))
		return
	}
	m.do(action{
		kind: doFailPath, attempt: l.id,
		shared: l.path != m.link(t.other).path, // else only the link is at fault
		// A path that lets a probe burst through may be too slow for bulk data, and would be left again and again.
		double: r.isBulk() && r.out.arrived+r.in.arrived < r.out.pending+r.in.pending,
	})
	m.lose(l, errPathSilent)
}

// isBulk reports whether more is on the link than a probe has measured.
func (r *report) isBulk() bool { return r.out.pending+r.in.pending > link.MaxZeros }

// crossingTime returns least plus the time that the bytes on a link of that age may need to cross. They move at the
// link's share of the probe's rate, or at its own average if that is faster. If no probe was timed, it assumes that the
// handshake's bytes took all of their round trip.
func (r *report) crossingTime(t timing, age, least time.Duration) time.Duration {
	probeTime := cmp.Or(t.probeTime, t.roundTrip*link.MaxZeros/handshakeRoom)
	perByte, wait := float64(probeTime)*float64(1+r.sharers)/link.MaxZeros, float64(least)
	for _, f := range []flow{r.out, r.in} {
		wait += float64(f.pending) * min(perByte, float64(age)/float64(max(f.arrived, 1)))
	}
	if r.isBulk() {
		wait = math.Ldexp(wait, t.doublings)
	}
	return time.Duration(min(wait, float64(time.Hour)))
}
