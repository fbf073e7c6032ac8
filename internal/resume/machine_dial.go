package resume

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"syscall"
	"time"

	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/verbs"
)

const (
	// headStart is how long a dial runs alone before the next path is tried beside it. An RDMA
	// connect that nobody answers would otherwise take over a minute to fail.
	headStart = 500 * time.Millisecond
	// firstLookup is how long a redial waits for a name at first. It doubles with each failed round.
	firstLookup = 500 * time.Millisecond
	// firstCommits is how often the first dial commits when links connect and then fail.
	firstCommits = 5
	// sourcePortRetries is how many more links a round tries in search of a free source port.
	sourcePortRetries = 3

	// The back-off doubles from minBackoff up to maxBackoff while dials fail. While links connect and then fail at
	// once, it doubles only flapLimit times.
	minBackoff = time.Millisecond
	maxBackoff = time.Second
	flapLimit  = 8
	// steadyAfter is how long an idle link must last for the back-off to start afresh.
	steadyAfter = 100 * time.Millisecond
	// After emptyLinkLimit links in a row have failed with nothing delivered, the next is probed.
	emptyLinkLimit = 2
)

// dialing is what only a dialer's machine knows.
type dialing struct {
	refusalGrace time.Duration // Config.RefusalGrace
	standby      bool          // Config.Standby
	assignment   assignment
	joins        bool // it must reach the listener that a sibling has reached
	takesPlain   bool // the caller has a use for a server that is not xprt

	round     round
	known     []path // those of the last look-up, and the listener's own
	purpose   purpose
	test      pathTest
	listener  listenerInfo
	last      path // of the latest commit
	avoidLast bool // that path failed to commit or to carry data, so it is tried last
	evidence  evidence

	backoffSteps int
	standbySteps int // like backoffSteps, for the standby
	failedRounds int // since the link was lost, or the dial began
	emptyLinks   int // links in a row that delivered nothing

	rdma        rdmaHistory
	rdmaFailure string        // why RDMA last failed, unless it has worked since
	upgradeWait time.Duration // the last interval between tries of a better path
	upgradeAt   time.Time     // zero unless a try of a better path is planned

	used         path    // of the last link that a commit made active
	failbacks    int     // failbacks in a row that did not last
	failbackLink attempt // the link of the last failback
}

// An rdmaHistory says how likely RDMA is to work for a session that is on TCP.
type rdmaHistory uint8

const (
	rdmaUntried    rdmaHistory = iota
	rdmaWorked                 // on an earlier link
	rdmaImpossible             // in this process
)

// A round looks the addresses up and tries each path once. A dial starts when the one before it has
// failed or had its head start. The first link that is ready for a commit ends the others.
type round struct {
	lookup      attempt // 0 once its result is in
	queue       []path  // still to be dialed
	portRetries int
	repeated    bool // a request has been repeated
	lookupErrs  []error
	failures    []failure
}

func (m *machine) beginRound() {
	d := m.dialing
	if d.listener.port != 0 {
		m.planRound(nil, nil)
		return
	}
	d.round = round{lookup: m.newAttempt()}
	var limit time.Duration
	if m.state == absent {
		limit = firstLookup << min(d.failedRounds, 16)
	}
	m.do(action{kind: doLookUp, attempt: d.round.lookup, after: limit})
}

// planRound dials the paths that the addresses stand for now. It adds those on which the listener was last reached,
// since a name may rotate through several servers.
func (m *machine) planRound(paths []path, lookupErrs []error) {
	d := m.dialing
	d.known = slices.Clone(paths)
	for _, p := range d.listener.paths {
		if !slices.Contains(d.known, p) {
			d.known = append(d.known, p)
		}
	}
	var queue []path
	if m.state == up {
		queue = m.betterPaths(m.seeksStandby())
	} else {
		queue = slices.Clone(d.known)
		slices.SortStableFunc(queue, func(a, b path) int { return cmp.Or(d.rank(a)-d.rank(b), d.compareKinds(a, b)) })
	}
	d.round = round{queue: queue, lookupErrs: lookupErrs}
	m.dialNext()
}

// rank orders a round's paths: RDMA goes before TCP, and the last path goes first unless it is to be avoided.
func (d *dialing) rank(p path) int {
	switch {
	case p == d.last && d.avoidLast:
		return 3
	case p == d.last:
		return 0
	case p.fallback:
		return 2
	}
	return 1
}

// dialNext dials the round's next path, or else ends the round if nothing of it is under way.
func (m *machine) dialNext() {
	r := &m.dialing.round
	if len(r.queue) == 0 {
		if m.findLink(func(l *linkRecord) bool { return l.inHandshake() && !l.isPromoted() }) == nil {
			m.onRoundFailed()
		}
		return
	}
	m.dial(r.queue[0])
	r.queue = r.queue[1:]
	m.giveHeadStart()
}

func (m *machine) dial(p path) *linkRecord {
	l := m.addLink(m.newAttempt(), p)
	l.dialedAt = m.event.now
	m.stats.DialAttempts++
	m.do(action{kind: doDial, attempt: l.id, path: m.dialing.listener.route(l.path), resume: m.state != connecting})
	return l
}

// isPromoted reports whether a commit is on its way on a link that was the standby.
func (l *linkRecord) isPromoted() bool { return l.state == linkCommitting && !l.since.IsZero() }

func (m *machine) giveHeadStart() {
	switch r := &m.dialing.round; {
	case len(r.queue) == 0 && m.findLink(m.deservesRepeat) == nil:
		m.stopTimer(timerHeadStart)
	case r.repeated:
		m.setTimer(timerHeadStart, maxBackoff)
	case m.dialsNextSoon():
		m.setTimer(timerHeadStart, floorWithOthers)
	default:
		m.setTimer(timerHeadStart, headStart)
	}
}

// dialsNextSoon reports whether the next path is dialed almost at once. A session with siblings probably has another
// path that works, and moves back to its own later. It does not fall back to TCP that quickly.
func (m *machine) dialsNextSoon() bool {
	d := m.dialing
	urgent := m.state == absent && d.failedRounds == 0 || d.purpose == forTest && d.standbySteps == 0
	next := d.round.queue
	return urgent && d.assignment.hasSiblings() && !d.listener.foreign && len(next) > 0 && (!next[0].fallback || d.last.fallback)
}

func (m *machine) onHeadStartOver() {
	if len(m.dialing.round.queue) > 0 {
		m.dialNext()
	} else {
		m.repeatRequests()
	}
}

// abandonRound ends all that is under way but for the link keep, which may be nil.
func (m *machine) abandonRound(keep *linkRecord) {
	m.dialing.round, m.dialing.purpose = round{}, forNothing
	m.stopTimer(timerHeadStart)
	m.stopTimer(timerPause)
	for _, l := range m.links {
		if l == keep || !l.inHandshake() {
			continue
		}
		if l.state == linkProbing && !l.path.fallback && keep != nil { // a later path has overtaken it
			m.dialing.rdmaFailure = probeError(errNoAnswer).Error()
		}
		m.drop(l, errDisplaced)
	}
}

func (m *machine) onHandshakeEvent(l *linkRecord) {
	switch kind := m.event.kind; {
	case kind == evFailed:
		m.onHandshakeFailed(l)
	case kind == evRequested: // the head start runs from here, since setting up a device can be slow
		l.datagram = m.event.datagram
		m.giveHeadStart()
	case kind == evConnected:
		m.onConnected(l)
	case kind == evProven && l.state == linkProbing:
		m.onProven(l)
	case kind == evConfirmed && l.state == linkCommitting:
		m.abandonRound(l) // one may have started beside the standby
		m.forgetEvidence()
		m.install(l)
	case kind == evConfirmed && l.state == linkJoining:
		m.onStandbyJoined()
		m.install(l)
	case kind == evPeerFinished && l.state == linkCommitting:
		m.detach(l)
		m.do(action{kind: doFinish, attempt: l.id})
	case kind == evRefused && l.state >= linkCommitting:
		m.failDial(l, m.event.err)
	default:
		m.failDial(l, errOutOfTurn)
	}
}

// onConnected commits at once, or probes first if the link would displace a working one or recent links delivered
// nothing. The probe finds a path that drops large packets, and measures how fast the path is.
func (m *machine) onConnected(l *linkRecord) {
	l.peer, l.timing = m.event.peer, m.event.timing
	other := l.peer.instance != m.dialing.listener.instance || l.peer.foreign != m.dialing.listener.foreign
	if other && (m.state != connecting || m.dialing.joins) {
		// Failing before the commit keeps a working link, and the round's other paths.
		m.failDial(l, errOtherListener)
		return
	}
	m.forgetEvidence()
	switch {
	case !l.peer.foreign && (m.state == up || m.dialing.emptyLinks >= emptyLinkLimit || m.needsProbeTime(l)):
		l.state = linkProbing
		if m.timers[timerHeadStart] != 0 { // it has answered, and on a far path its probe takes as long again
			m.setTimer(timerHeadStart, headStart+m.event.now.Sub(l.dialedAt))
		}
		m.do(action{kind: doProbe, attempt: l.id})
	default:
		m.commit(l)
	}
}

func (m *machine) onProven(l *linkRecord) {
	d := m.dialing
	d.emptyLinks = 0
	if m.state != up || !m.seeksStandby() {
		m.commit(l)
		return
	}
	purpose := d.purpose
	m.abandonRound(l)
	d.purpose = purpose
	l.state = linkJoining
	m.generation++
	m.do(action{kind: doJoin, attempt: l.id, generation: m.generation})
}

func (m *machine) commit(l *linkRecord) {
	d := m.dialing
	resume := m.state != connecting
	d.listener.update(l, d.known)
	m.abandonRound(l)
	d.last, d.avoidLast, d.test, d.standbySteps = l.path, false, pathTest{}, 0
	m.makeWayFor(l)
	if l.peer.foreign {
		m.install(l)
		return
	}
	if l.isPromoted() { // it may have died unnoticed
		m.setTimer(timerPause, 2*headStart)
	}
	// An early commit has data sent right behind it, which saves a round trip. Once a round has failed, the listener may
	// have given up, so the data waits for the answer rather than count as sent.
	early := resume && d.failedRounds == 0
	m.generation++
	m.do(action{kind: doCommit, attempt: l.id, generation: m.generation, resume: resume, early: early})
	if early {
		l.attached = true
		m.do(action{kind: doAttach, attempt: l.id, early: true})
	}
}

func (m *machine) onHandshakeFailed(l *linkRecord) {
	d, err := m.dialing, m.event.err
	switch {
	case l.state == linkProbing:
		d.backoffSteps = min(d.backoffSteps, flapLimit-1) // the listener is there, so do not wait long
		m.failDial(l, probeError(err))
	case l.state == linkCommitting:
		d.avoidLast = true
		m.failDial(l, fmt.Errorf("%v: %w: %w", l.path, errUnconfirmed, err))
	case l.original != nil:
		m.onRepeatFailed(l, err)
	case sourcePortTaken(err) && d.round.portRetries < sourcePortRetries:
		d.round.portRetries++
		d.round.queue = slices.Insert(d.round.queue, 0, l.path)
		m.drop(l, err)
		m.dropRepeat(l)
		m.dialNext()
	default:
		m.failDial(l, err)
	}
}

// failDial notes why a link of the round came to nothing, and goes on with the round.
func (m *machine) failDial(l *linkRecord, err error) {
	d := m.dialing
	var end error
	switch {
	case m.state == absent:
		end = m.checkGone(l, err)
	case m.state == connecting && d.takesPlain && NotXprt(err): // RDMA may be silent for long
		end = err
	}
	if end != nil {
		m.end(end)
		return
	}
	m.drop(l, err)
	m.dropRepeat(l)
	// Of several failures on RDMA, one that got as far as a device says the most.
	if !l.path.fallback && (len(d.round.failures) == 0 || !errors.Is(err, verbs.ErrNoDevice)) {
		d.rdmaFailure = err.Error()
		if errors.Is(err, verbs.ErrUnsupported) {
			d.rdma = rdmaImpossible
		}
	}
	d.round.failures = append(d.round.failures, failure{l.path, err})
	m.dialNext()
}

func (m *machine) onRoundFailed() {
	d := m.dialing
	err := summarize(d.round.lookupErrs, d.round.failures)
	answered := slices.ContainsFunc(d.round.failures, func(f failure) bool { return isAnswer(f.err) })
	d.round = round{}
	switch {
	case m.state == up:
		if m.stats.Fallback != "" {
			m.stats.Fallback = cmp.Or(d.rdmaFailure, m.stats.Fallback)
		}
		m.onTaskFailed()
	case m.state == connecting && (errors.Is(err, errUnproven) || errors.Is(err, errUnconfirmed) && m.generation < firstCommits):
		d.failedRounds++
		m.beginRound() // try again, since the listener may have made its session already
	case m.state == connecting, m.event.finished && errors.Is(err, syscall.ECONNREFUSED):
		m.end(err)
	default:
		m.cause = err
		d.failedRounds++
		d.backoffSteps++
		m.timers[timerPause] = m.newAttempt()
		m.do(action{
			kind: doSetTimer, attempt: m.timers[timerPause], timer: timerPause, after: backoff(d.backoffSteps), shared: !answered,
		})
	}
}

// noteUnfinishedRound makes what the round has shown so far the cause of the absence.
func (m *machine) noteUnfinishedRound() {
	failures := slices.DeleteFunc(m.dialing.round.failures, failure.lacksRDMA)
	for _, l := range m.links {
		if l.state == linkProbing {
			failures = append(failures, failure{l.path, probeError(errNoAnswer)})
		}
	}
	if len(failures) > 0 {
		m.cause = summarize(nil, failures)
	}
}

// interruption returns the error of a first dial whose context has ended with err.
func (m *machine) interruption(err error) error {
	r := &m.dialing.round
	failures := r.failures
	for _, l := range m.links {
		switch {
		case l.state == linkConnecting && l.original == nil:
			failures = append(failures, failure{l.path, fmt.Errorf("no answer to the request, so it may not be an xprt peer: %w", err)})
		case l.state == linkProbing:
			failures = append(failures, failure{l.path, fmt.Errorf("%w: %w", probeError(errNoAnswer), err)})
		case l.state == linkCommitting:
			failures = append(failures, failure{l.path, fmt.Errorf("no answer to the commit: %w", err)})
		}
	}
	if len(failures) == len(r.failures) {
		return err
	}
	return summarize(r.lookupErrs, failures)
}

// onDialerUp follows a commit's success, and reports whether the session is on another path than before.
func (m *machine) onDialerUp(l *linkRecord) (switched bool) {
	d := m.dialing
	switched, d.used = d.used != l.path, l.path
	l.timing = m.event.timing
	d.failedRounds, d.upgradeAt = 0, time.Time{}
	if d.assignment.hasSiblings() && d.isAssigned(l.path) {
		d.upgradeWait = 0
	}
	if l.path.fallback {
		m.stats.Fallback = cmp.Or(d.rdmaFailure, fmt.Sprintf("RDMA did not connect within %v", headStart))
	} else {
		d.rdma, d.rdmaFailure, d.upgradeWait = rdmaWorked, "", 0
	}
	return switched
}

// redial starts to replace the active link, which has just been lost.
func (m *machine) redial(lost *linkRecord, cause error) {
	d := m.dialing
	m.abandonRound(nil)
	d.test = pathTest{}
	d.noteLoss(lost, cause, m.event)
	d.noteFailbackLoss(lost, m.event.now)
	d.avoidLast = d.avoidLast || lost.silent
	standby := m.standby()
	if standby != nil && standby.silent {
		m.drop(standby, errPathSilent)
		standby = nil
	}
	switch {
	case standby != nil:
		if !lost.path.fallback {
			d.rdmaFailure = cause.Error()
		}
		m.commit(standby)
	case d.backoffSteps == 0:
		m.beginRound()
	default:
		m.setTimer(timerPause, backoff(d.backoffSteps))
	}
}

// noteLoss sets the back-off from what the lost active link had achieved, and counts it if it delivered nothing.
func (d *dialing) noteLoss(l *linkRecord, cause error, failed *event) {
	requested := errors.Is(cause, ErrDropped)
	sent := failed.activity&link.Sent != 0
	delivered := failed.activity&link.Delivered != 0
	moved := delivered || failed.activity&link.Advanced != 0

	if moved || requested || failed.now.Sub(l.since) >= steadyAfter {
		d.backoffSteps = 0
	} else {
		d.backoffSteps = min(d.backoffSteps+1, flapLimit)
	}
	switch {
	case delivered, moved && (!sent || l.peer.foreign):
		d.emptyLinks = 0
	case !requested && (sent || !l.peer.foreign): // a probe costs little, so even an idle link counts
		d.emptyLinks++
	}
	// A foreign listener answers no probe, so only the dialer's own data shows that a path carries nothing.
	if l.peer.foreign && d.emptyLinks > emptyLinkLimit {
		d.emptyLinks, d.avoidLast = 0, true
		if !l.path.fallback {
			d.rdmaFailure = fmt.Sprintf("%v connects but carries no data: %v", l.path, cause)
			d.rdma, d.upgradeWait = rdmaUntried, upgradeAgain // it would connect, so do not hurry back
		}
	}
}

func backoff(steps int) time.Duration { return min(minBackoff<<min(steps-1, 16), maxBackoff) }

// On InfiniBand and RoCE the kernel takes over four seconds to resend a connection request that was lost.
// So a dialer without a link, once it has no other path to try, repeats an unanswered request on a new link.
// The original stays, since its listener may only be slow. Each repeat replaces the one before, so a path
// has two connects at most.

// deservesRepeat reports whether l is an original whose request may have been lost.
func (m *machine) deservesRepeat(l *linkRecord) bool {
	return m.state != up && l.state == linkConnecting && l.datagram && l.original == nil
}

func (m *machine) repeatRequests() {
	for _, l := range slices.Clone(m.links) {
		if m.deservesRepeat(l) {
			m.dropRepeat(l)
			m.dialing.round.repeated = true
			m.dial(l.path).original = l
		}
	}
	m.giveHeadStart()
}

// dropRepeat ends the repeat of original, if there is one that is unanswered too.
func (m *machine) dropRepeat(original *linkRecord) {
	if l := m.findLink(func(l *linkRecord) bool { return l.original == original && l.state == linkConnecting }); l != nil {
		m.drop(l, errNoAnswer)
	}
}

// onRepeatFailed leaves the path's outcome to the original, unless the answer holds for that as well.
func (m *machine) onRepeatFailed(l *linkRecord, err error) {
	if l.original.state == linkConnecting && (final(err) || errors.Is(err, syscall.ECONNREFUSED)) {
		m.drop(l.original, err)
		m.failDial(l, err)
		return
	}
	m.drop(l, err)
	m.dialNext()
}
