package resume

import (
	"fmt"
	"slices"
	"time"
)

// A sessionState says whether a session has a link.
type sessionState uint8

const (
	connecting sessionState = iota // it has never had one
	up                             // it has an active link
	absent                         // it has lost that, and the resume window runs
	ended
)

// A linkState says how far one of a session's links has come.
type linkState uint8

const (
	linkConnecting linkState = iota
	linkProbing              // a full-size message is crossing it, there and back
	linkCommitting           // it is to be the active link; any earlier one is detached
	linkJoining              // it is to be the standby
	linkActive               // the protocol runs on it
	linkStandby              // it is ready for a commit
	linkDraining             // it has failed or was dropped, and still holds resources
)

// A linkRecord is a link as the machine knows it.
type linkRecord struct {
	id       attempt
	state    linkState
	path     path
	peer     peerTraits
	dialedAt time.Time
	since    time.Time     // when it became active or the standby
	attached bool          // the protocol has a channel on it
	timing   timing        // on a dialer
	floor    time.Duration // the least time-out with which it is watched for silence; 0 if it is not
	timeout  time.Duration // the time-out that passed when it fell silent
	silent   bool
	datagram bool        // its request has left, as a datagram
	original *linkRecord // the link whose request this one repeats, or nil
}

func (l *linkRecord) inHandshake() bool { return l.state < linkActive }

// established reports whether the link is the active one or the standby.
func (l *linkRecord) established() bool { return l.state == linkActive || l.state == linkStandby }

// A machine makes every decision in the life of a session. It does no I/O, reads no clock and draws no random number,
// so a test can play any order of events against it. This file has what both ends share. The files machine_*.go have
// the dialer's part: dialing, telling when the listener is gone, testing a silent link, and keeping a standby.
type machine struct {
	resumeWindow time.Duration
	dialing      *dialing // nil on the listening side

	state      sessionState
	links      []*linkRecord
	timers     [timerKinds]attempt // 0 unless it runs
	issued     attempt
	generation uint64 // of the latest commit or join
	cause      error  // why there is no link, or why the session has ended
	orphaned   bool   // its listener is closed, and no link can come any more
	stats      Stats

	// These are of the current step.
	event   *event
	actions []action
}

// step takes an event, and appends what to do to actions.
func (m *machine) step(ev *event, actions []action) []action {
	m.event, m.actions = ev, actions
	l := m.link(ev.attempt)
	switch {
	case l != nil && ev.kind == evDrained:
		m.forget(l)
	case m.state == ended:
	case l != nil && l.state == linkDraining:
	case ev.kind == evCommitted, ev.kind == evJoined:
		m.onCommitted(l)
	case ev.attempt == 0:
		m.onCommand()
	case l != nil:
		m.onLinkEvent(l)
	case slices.Contains(m.timers[:], ev.attempt):
		m.onTimer(timerKind(slices.Index(m.timers[:], ev.attempt)))
	case m.dialing != nil && ev.attempt == m.dialing.round.lookup:
		m.planRound(ev.paths, ev.lookupErrs)
	default: // the attempt was given up before its result came
	}
	actions = m.actions
	m.event, m.actions = nil, nil
	return actions
}

// onCommand takes the events that name no attempt: what the user, the protocol or the listener asks for.
func (m *machine) onCommand() {
	switch m.event.kind {
	case evStart:
		m.beginRound()
	case evGiveUp:
		if m.state == connecting {
			m.end(m.interruption(m.event.err))
		}
	case evReconnect:
		// The link stays active until it is reported down, so that what it has received is handled.
		if l := m.active(); l != nil {
			m.do(action{kind: doDrop, attempt: l.id, err: ErrDropped})
		}
	case evEnd:
		m.end(m.event.err)
	case evListenerClosed:
		m.onListenerClosed()
	case evListenerMoved:
		if listener := &m.dialing.listener; listener.direct { // the port means nothing on the far side of a proxy
			listener.port = m.event.port
		}
	}
}

// onListenerClosed points the dialer to the private port. One that cannot be told cannot resume.
func (m *machine) onListenerClosed() {
	switch {
	case m.state != up:
		m.end(errListenerClosed)
	case m.event.port != 0:
		m.do(action{kind: doTellPort, port: m.event.port})
	default:
		m.orphaned = true
	}
}

func (m *machine) onLinkEvent(l *linkRecord) {
	if m.event.kind == evStopped {
		// Only a dialer that can resume acts now, and only for a link that it relies on. All else waits for evFailed.
		if m.dialing == nil || l.peer.foreign || !l.established() && !l.isPromoted() {
			return
		}
		m.event.kind = evFailed // the next route is found while this link drains
	}
	switch kind := m.event.kind; {
	case kind == evAttached:
		m.activate(l)
	case kind == evFailed && l.state == linkActive:
		m.lose(l, m.event.err)
	case kind == evFailed && l.state == linkStandby:
		m.loseStandby(l, m.event.err)
	case kind == evSilent, kind == evHeard, kind == evReport, kind == evPathFailed, kind == evAlarm:
		if l.established() {
			m.onSilenceEvent(l)
		}
	case m.dialing != nil && l.state == linkStandby:
		m.loseStandby(l, errOutOfTurn)
	case m.dialing != nil:
		m.onHandshakeEvent(l)
	}
}

func (m *machine) onTimer(kind timerKind) {
	m.timers[kind] = 0
	switch kind {
	case timerPause:
		m.beginRound()
	case timerHeadStart:
		m.onHeadStartOver()
	case timerTest:
		m.onTestTimer()
	case timerOtherTest:
		m.review()
	case timerFailback:
		m.onFailbackDue()
	case timerGrace:
		m.onGraceOver()
	default:
		m.expire()
	}
}

// onCommitted takes a link on the listening side. The dialer has chosen it, so the listener checks only that it is not
// stale.
func (m *machine) onCommitted(l *linkRecord) {
	ev := m.event
	if l == nil {
		l = m.addLink(ev.attempt, ev.path)
	}
	l.peer = ev.peer
	if m.state != connecting && ev.generation <= m.generation || ev.kind == evJoined && m.state != up {
		m.refuseStale(l)
		return
	}
	m.generation = ev.generation
	if ev.kind == evJoined {
		l.state = linkJoining
	} else {
		m.makeWayFor(l)
	}
	if !l.peer.foreign {
		m.do(action{kind: doConfirm, attempt: l.id})
	}
	m.install(l)
}

func (m *machine) refuseStale(l *linkRecord) {
	if l.state == linkStandby { // no handshake time-out would end it
		m.loseStandby(l, errOutOfTurn)
		return
	}
	l.state = linkDraining // it fails when the dialer hangs up, or the session ends
	m.do(action{kind: doRefuseStale, attempt: l.id})
}

// install follows the listener's acceptance of a commit or a join, on both sides. The link then gets the protocol, or
// becomes the standby.
func (m *machine) install(l *linkRecord) {
	if l.state == linkCommitting {
		l.attached = true
		m.do(action{kind: doAttach, attempt: l.id})
		return
	}
	if old := m.standby(); old != nil {
		m.drop(old, errDisplaced)
	}
	l.state, l.since = linkStandby, m.event.now
	m.do(action{kind: doStandBy, attempt: l.id})
	m.review()
}

// makeWayFor drops the active link before a commit or its answer is sent on next. Those state what this side has
// received, which would be out of date if the old link went on delivering.
func (m *machine) makeWayFor(next *linkRecord) {
	next.state, next.silent = linkCommitting, false
	old := m.active()
	if old == nil {
		return
	}
	m.drop(old, errDisplaced)
	m.becomeAbsent(errDisplaced)
	if m.dialing == nil && old.path.provider == next.path.provider { // this is often the first news of a loss
		m.do(action{kind: doAnnounce, attempt: old.id, change: LinkLost, err: errDisplaced})
	}
}

func (m *machine) activate(l *linkRecord) {
	l.state, l.since = linkActive, m.event.now
	provider := l.path.provider.Name()
	change := Connected
	if m.state != connecting {
		m.stats.Reconnects++
		change = Resumed
		if provider != m.stats.Provider {
			change = Moved
		}
	}
	m.state, m.cause = up, nil
	m.stopTimer(timerResume)
	m.stats.Provider, m.stats.Fallback = provider, ""
	switched := false
	if m.dialing != nil {
		switched = m.onDialerUp(l)
	} else if l.path.fallback {
		m.stats.Fallback = "the dialer chose TCP"
	}
	m.do(action{kind: doAnnounce, change: change})
	if switched && change == Resumed {
		m.do(action{kind: doAnnounce, change: Switched})
	}
	m.review()
}

// lose handles the failure of the active link.
func (m *machine) lose(l *linkRecord, cause error) {
	m.drop(l, cause)
	if m.dialing == nil && (l.peer.foreign || m.event.finished) {
		m.end(fmt.Errorf("%w: %w", ErrLost, cause))
		return
	}
	m.do(action{kind: doAnnounce, change: LinkLost, err: cause})
	if m.orphaned {
		m.end(errListenerClosed)
		return
	}
	m.becomeAbsent(cause)
	if m.dialing != nil {
		m.redial(l, cause)
	}
}

func (m *machine) becomeAbsent(cause error) {
	m.state, m.cause = absent, cause
	m.stopTimer(timerTest)
	m.stopTimer(timerOtherTest)
	m.stopTimer(timerFailback)
	m.setTimer(timerResume, m.resumeWindow)
}

// expire ends the session when its resume window has passed. It does not wrap the cause, which may be io.EOF or a
// time-out: callers must take this error for neither.
func (m *machine) expire() {
	if m.dialing != nil {
		m.noteUnfinishedRound()
	}
	m.end(fmt.Errorf("%w of %v (%s); dial again, or raise Config.ResumeWindow", ErrExpired, m.resumeWindow, m.cause.Error()))
}

// end ends the session. A nil err means a clean end.
func (m *machine) end(err error) {
	if m.event.finished {
		err = nil
	}
	for kind := range timerKinds {
		m.stopTimer(kind)
	}
	for _, l := range m.links {
		m.drop(l, errOver)
	}
	m.do(action{kind: doEnd, err: err})
	if m.state != connecting {
		m.do(action{kind: doAnnounce, change: Closed, err: err})
	}
	m.state, m.cause = ended, err
	m.releaseIfDone()
}

func (m *machine) addLink(id attempt, p path) *linkRecord {
	l := &linkRecord{id: id, path: p}
	m.links = append(m.links, l)
	return l
}

func (m *machine) detach(l *linkRecord) {
	if l.attached {
		l.attached = false
		m.do(action{kind: doDetach, attempt: l.id})
	}
}

func (m *machine) drop(l *linkRecord, cause error) {
	m.detach(l)
	l.state = linkDraining
	m.do(action{kind: doDrop, attempt: l.id, err: cause})
}

// forget follows a link's drain, which is reported after its failure.
func (m *machine) forget(l *linkRecord) {
	m.links = slices.DeleteFunc(m.links, func(other *linkRecord) bool { return other == l })
	m.releaseIfDone()
}

func (m *machine) releaseIfDone() {
	if m.state == ended && len(m.links) == 0 {
		m.do(action{kind: doRelease})
	}
}

func (m *machine) link(id attempt) *linkRecord {
	return m.findLink(func(l *linkRecord) bool { return l.id == id })
}

func (m *machine) active() *linkRecord { return m.linkIn(linkActive) }

func (m *machine) standby() *linkRecord { return m.linkIn(linkStandby) }

func (m *machine) linkIn(state linkState) *linkRecord {
	return m.findLink(func(l *linkRecord) bool { return l.state == state })
}

func (m *machine) findLink(match func(*linkRecord) bool) *linkRecord {
	if i := slices.IndexFunc(m.links, match); i >= 0 {
		return m.links[i]
	}
	return nil
}

func (m *machine) setTimer(kind timerKind, after time.Duration) {
	m.timers[kind] = m.newAttempt()
	m.do(action{kind: doSetTimer, attempt: m.timers[kind], timer: kind, after: after})
}

func (m *machine) stopTimer(kind timerKind) {
	if m.timers[kind] != 0 {
		m.timers[kind] = 0
		m.do(action{kind: doStopTimer, timer: kind})
	}
}

func (m *machine) newAttempt() attempt {
	m.issued++
	return m.issued
}

func (m *machine) do(a action) { m.actions = append(m.actions, a) }

func count(yes bool) int {
	if yes {
		return 1
	}
	return 0
}
