package resume

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"syscall"
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/verbs"
)

// A world plays the part of two sessions and the network around their machines. Whatever could happen
// next waits in a bag, from which it is drawn at random, and time passes only when a timer is drawn.
// A broken rule panics.
type world struct {
	random   *rand.Rand
	now      time.Time
	bag      []func()
	paths    []path
	foreign  bool // the listener, which then has no side
	dialer   *side
	listener *side // nil until the first commit
	wires    []*wire
	arrived  uint64 // at the listener
	closed   bool   // the listener
	direct   bool   // the path
	seen     map[string]int
	trace    []string // nil unless wanted
}

// A side is one end's session.
type side struct {
	name     string
	machine  machine
	finished bool

	links    map[attempt]*wire // until they are drained
	timers   [timerKinds]attempt
	lookups  int
	attached []*wire
	changes  []ChangeKind
	ended    bool
	released bool
}

// A wire is a link, with a name on each side that knows it.
type wire struct {
	path      path
	ids       map[*side]attempt
	failed    map[*side]error
	activity  link.Activity
	proven    bool
	committed bool
	standing  map[*side]bool
	reports   []uint64 // what each of its answers has said to have arrived
}

// namedProvider is all that a machine needs of a provider.
type namedProvider struct {
	verbs.Provider
	name string
}

func (p namedProvider) Name() string { return p.name }

var (
	rdmaPath  = path{provider: namedProvider{name: "rdma"}, addr: "192.0.2.1:7"}
	otherPath = path{provider: namedProvider{name: "rdma"}, addr: "192.0.2.2:7", route: route{order: 1}}
	tcpPath   = path{provider: namedProvider{name: "tcp"}, addr: "192.0.2.1:7", fallback: true}

	errBroken   = errors.New("broken")
	dialErrors  = []error{syscall.ECONNREFUSED, verbs.ErrNoDevice, verbs.ErrUnsupported, syscall.EADDRNOTAVAIL, errBroken, ErrRefused, verbs.ErrVersion}
	pathChoices = [][]path{{rdmaPath}, {rdmaPath, tcpPath}, {rdmaPath, tcpPath}, {rdmaPath, otherPath, tcpPath}}
)

func newWorld(seed, n uint64, seen map[string]int) *world {
	w := &world{random: rand.New(rand.NewPCG(seed, n)), now: time.Unix(1e9, 0), seen: seen, dialer: newSide("dialer")}
	w.paths, w.foreign = pick(w, pathChoices), w.oneIn(10)
	w.direct = !w.foreign && !w.oneIn(3)
	w.dialer.machine.dialing = &dialing{standby: w.oneIn(2), assignment: pick(w, []assignment{{}, {}, {0, 2}, {1, 2}})}
	return w
}

func newSide(name string) *side {
	return &side{name: name, machine: machine{resumeWindow: 30 * time.Second}, links: make(map[attempt]*wire)}
}

func pick[T any](w *world, from []T) T { return from[w.random.IntN(len(from))] }

func (w *world) oneIn(n int) bool { return w.random.IntN(n) == 0 }

func (w *world) later(f func()) { w.bag = append(w.bag, f) }

func must(ok bool, rule string) {
	if !ok {
		panic(rule)
	}
}

// play runs a session through some luck and mishaps, ends it, and checks that nothing is left.
func (w *world) play() {
	w.tell(w.dialer, event{kind: evStart})
	for range 20 + w.random.IntN(140) {
		if len(w.bag) == 0 || w.oneIn(8) {
			w.mishap()
		} else {
			w.draw()
		}
	}
	w.closed = true
	for _, s := range w.sides() {
		w.tell(s, event{kind: evEnd})
	}
	for len(w.bag) > 0 {
		w.draw()
	}
	for _, s := range w.sides() {
		must(s.released, "a session was never released")
	}
}

func (w *world) sides() []*side {
	if w.listener == nil {
		return []*side{w.dialer}
	}
	return []*side{w.dialer, w.listener}
}

func (w *world) draw() {
	i := w.random.IntN(len(w.bag))
	f := w.bag[i]
	w.bag = slices.Delete(w.bag, i, i+1)
	f()
}

func (w *world) mishap() {
	s := pick(w, w.sides())
	switch n := w.random.IntN(60); {
	case n == 0:
		w.tell(s, event{kind: evEnd, err: pick(w, []error{nil, errBroken})})
	case n == 1:
		w.tell(w.dialer, event{kind: evGiveUp, err: context.Canceled})
	case n == 2 && w.listener != nil:
		private := pick(w, []uint16{0, 9})
		w.closed = w.closed || private == 0
		w.tell(w.listener, event{kind: evListenerClosed, port: private})
	case n == 3:
		s.finished = len(s.attached) > 0
	case n < 9:
		w.tell(s, event{kind: evReconnect})
	case n < 18 && len(s.attached) > 0:
		pick(w, s.attached).activity |= link.Activity(w.random.IntN(8))
	case n < 32 && len(s.attached) > 0:
		w.fail(s, pick(w, s.attached), errBroken)
	case n < 50 && len(s.attached) > 0 && !w.foreign:
		id := pick(w, s.attached).ids[s]
		w.tell(s, event{kind: evSilent, attempt: id, timeout: floorAlone, pathUnderTest: s == w.dialer && w.oneIn(3)})
		if s == w.dialer && w.oneIn(5) {
			w.later(func() { w.tell(s, event{kind: evPathFailed, attempt: id}) })
		}
		if w.oneIn(3) {
			w.later(func() { w.tell(s, event{kind: evHeard, attempt: id}) })
		}
	case len(w.wires) > 0:
		w.fail(s, w.wires[len(w.wires)-1], errBroken)
	}
}

// fail breaks a wire at one side. That side learns of it a little later, and the other may.
func (w *world) fail(s *side, wr *wire, cause error) {
	id, known := wr.ids[s]
	if wr.failed[s] != nil || !known {
		return
	}
	wr.failed[s] = cause
	failure := event{kind: evFailed, attempt: id, err: cause, activity: wr.activity}
	stopped := failure
	stopped.kind = evStopped
	w.later(func() { w.tell(s, stopped) })
	w.later(func() { w.tell(s, failure) })
	w.later(func() {
		w.tell(s, failure)
		delete(s.links, id)
		w.tell(s, event{kind: evDrained, attempt: id})
	})
	for _, other := range w.sides() {
		if other != s && !w.oneIn(4) {
			w.later(func() { w.fail(other, wr, errBroken) })
		}
	}
}

// tell gives a side's machine an event, does what it says, and checks it.
func (w *world) tell(s *side, ev event) {
	ev.now, ev.finished = w.now, s.finished
	if wr := s.links[ev.attempt]; wr != nil && ev.kind == evReport && !s.machine.dialing.test.askedAt.IsZero() {
		wr.reports = append(wr.reports, ev.report.out.arrived)
	}
	if l := s.machine.link(ev.attempt); l != nil && ev.kind == evPathFailed && l.state == linkActive {
		defer func(silent bool) {
			must(silent == (l.state != linkActive), "a failed path took a link that had spoken, or spared a silent one")
			w.seen["a test result is shared"] += count(silent)
		}(l.silent)
	}
	wasEnded, wasUp := s.ended, s.machine.state == up
	actions := s.machine.step(&ev, nil)
	if w.trace != nil {
		w.trace = append(w.trace, fmt.Sprintf("%s: event %d of attempt %d (%v)", s.name, ev.kind, ev.attempt, ev.err))
	}
	for i, a := range actions {
		must(!s.released && (!wasEnded || a.kind == doRelease), "an action came after the end")
		must(a.kind > doFinish || i == len(actions)-1, "an action that may answer at once was not the last")
		if a.kind == doDetach && wasUp {
			w.checkDetach(s, ev, actions[i:])
		}
		w.do(s, a)
	}
	w.checkState(s)
}

func (w *world) checkDetach(s *side, ev event, rest []action) {
	endError := slices.ContainsFunc(rest, func(a action) bool { return a.kind == doEnd })
	old, next := s.links[rest[0].attempt], s.links[ev.attempt]
	if endError || s != w.dialer || old.failed[s] != nil || old == next {
		return
	}
	must(w.foreign || next.proven, "a working link was displaced by an unproven one")
	d, from, to := s.machine.dialing, s.machine.link(rest[0].attempt).path, s.machine.link(ev.attempt).path
	switch {
	case slices.ContainsFunc(rest, func(a action) bool { return errors.Is(a.err, errPathSilent) }):
		n := len(next.reports)
		must(n >= 2, "a silent link was left before another had answered twice")
		must(next.reports[n-1] == next.reports[n-2], "a link was left while its bytes were arriving")
		w.seen["a silent link is left"]++
	case ev.kind != evReport:
		w.seen["a working link is displaced"]++
		w.seen["a move to its own path"] += count(to.fallback == from.fallback && d.isAssigned(to) && !d.isAssigned(from))
	default:
		must(d.compare(to, from) < 0, "traffic returned to a path that is not preferred")
		w.seen["a return"]++
	}
}

func (w *world) checkState(s *side) {
	m, active, standbys := &s.machine, 0, 0
	for _, l := range m.links {
		active += count(l.state == linkActive)
		standbys += count(l.state == linkStandby)
		if l.original != nil && l.state == linkConnecting {
			must(l.original.inHandshake(), "a repeat has outlived its original")
			must(l == m.findLink(func(o *linkRecord) bool { return o.original == l.original && o.state == linkConnecting }), "a request has two repeats")
			w.seen["a request is repeated"]++
		}
		must(l.attached == slices.Contains(s.attached, s.links[l.id]), "a channel is open and forgotten, or the reverse")
	}
	must(active <= 1 && standbys <= 1, "two links are active, or stand by")
	must((active > 0) == (m.state == up), "a session is up with no link, or the reverse")
	if d := m.dialing; d != nil && m.state == up && !w.foreign && d.standby && standbys == 0 {
		busy := s.lookups > 0 || s.timers[timerPause] != 0 || m.findLink((*linkRecord).inHandshake) != nil
		must(busy, "there is no standby and nothing is done about it")
	}
	must((m.state == absent) == (s.timers[timerResume] != 0), "the resume window does not match the absence")
	must(s.timers[timerOtherTest] == 0 || m.silentLink() != nil, "another's test is awaited with no silent link")
	must(m.state == absent || s.timers[timerGrace] == 0, "refusals are waited out with a working link")
	if m.dialing != nil && (m.state == connecting || m.state == absent) {
		busy := s.lookups > 0 || s.timers[timerPause] != 0 || m.findLink((*linkRecord).inHandshake) != nil
		must(busy, "a dialer without a link does nothing")
	}
}

func (w *world) do(s *side, a action) {
	wr := s.links[a.attempt]
	switch a.kind {
	case doLookUp:
		w.lookUp(a)
	case doDial:
		w.dial(a)
	case doProbe:
		must(!w.foreign, "a probe went to a foreign listener")
		w.seen["a probe"]++
		w.cross(wr, func() {
			wr.proven = true
			w.tell(s, event{kind: evProven, attempt: a.attempt})
		})
	case doCommit:
		must(len(s.attached) == 0, "the state was sent while a link could change it")
		must(!wr.committed, "a link got two commits")
		must(!w.foreign, "a commit went to a foreign listener")
		must(!a.early || a.resume, "data rides behind a commit that cannot take it")
		wr.committed = true
		if wr.standing[s] {
			w.seen["the standby takes over"]++
		}
		w.cross(wr, func() { w.receiveCommit(wr, a) })
	case doJoin:
		must(!w.foreign && wr.proven, "a link joined unproven, or joined a foreign listener")
		w.cross(wr, func() { w.receiveCommit(wr, a) })
	case doStandBy:
		wr.standing[s] = true
	case doPing:
		w.ping(s, wr)
	case doConfirm:
		must(len(s.attached) == 0 || s.machine.link(a.attempt).state != linkCommitting, "the state was sent while a link could change it")
		w.answer(wr, event{kind: evConfirmed})
	case doRefuseStale:
		w.seen["a stale commit"]++
		w.answer(wr, event{kind: evRefused, err: verdictError(codec.Stale, "")})
		w.later(func() { w.fail(s, wr, errHandshakeTimeout) })
	case doAttach:
		if !slices.Contains(s.attached, wr) {
			s.attached = append(s.attached, wr)
		}
		must(len(s.attached) == 1, "two links are attached")
		if w.oneIn(50) {
			w.tell(s, event{kind: evEnd, err: codec.ErrMalformed})
		} else if !a.early {
			w.tell(s, event{kind: evAttached, attempt: a.attempt})
		}
	case doFinish:
		must(len(s.attached) == 0, "the last state was applied with a channel open")
		w.seen["the listener has finished"]++
		w.tell(s, event{kind: evEnd})
	case doTellPort:
		must(len(s.attached) > 0, "the port was told with no link")
		w.later(func() { w.tell(w.dialer, event{kind: evListenerMoved, port: a.port}) })
	case doDetach:
		must(slices.Contains(s.attached, wr), "a link that was not attached was detached")
		s.attached = slices.DeleteFunc(s.attached, func(other *wire) bool { return other == wr })
	case doDrop:
		w.fail(s, wr, a.err)
	case doSetTimer:
		w.setTimer(s, a)
	case doStopTimer:
		s.timers[a.timer] = 0
	case doAnnounce:
		must((a.change == Connected) == (len(s.changes) == 0), "the first change, and no other, is Connected")
		must(!slices.Contains(s.changes, Closed), "a change came after Closed")
		s.changes = append(s.changes, a.change)
		w.seen[string(a.change)]++
	case doEnd:
		must(len(s.attached) == 0, "the protocol was ended with a channel open")
		s.ended = true
		if errors.Is(a.err, ErrExpired) {
			w.seen["the window passes"]++
		}
		if s == w.dialer && s.machine.dialing.evidence.refusals == pastGrace && errors.Is(a.err, ErrLost) {
			w.seen["the listener is gone"]++
		}
	case doRelease:
		must(s.ended && len(s.links) == 0, "resources were released from under a link")
		must(s.timers == [timerKinds]attempt{}, "a timer outlived its session")
		s.released = true
	}
}

func (w *world) lookUp(a action) {
	w.dialer.lookups++
	w.later(func() {
		w.dialer.lookups--
		result := event{kind: evResolved, attempt: a.attempt, paths: w.paths}
		if w.oneIn(30) {
			result.paths, result.lookupErrs = nil, []error{errBroken}
		}
		w.tell(w.dialer, result)
	})
}

func (w *world) dial(a action) {
	s := w.dialer
	if a.path.addr == "192.0.2.1:9" {
		must(w.direct, "a private port was dialed through a proxy")
		w.seen["a dial to the private port"]++
	}
	wr := &wire{path: a.path, ids: map[*side]attempt{s: a.attempt}, failed: make(map[*side]error), standing: make(map[*side]bool)}
	s.links[a.attempt] = wr
	w.wires = append(w.wires, wr)
	w.later(func() {
		w.tell(s, event{kind: evRequested, attempt: a.attempt, datagram: !a.path.fallback})
		w.later(func() {
			if w.closed && w.oneIn(2) {
				w.fail(s, wr, syscall.ECONNREFUSED)
				return
			}
			if w.oneIn(12) || !a.path.fallback && len(w.paths) > 1 && w.oneIn(2) {
				w.fail(s, wr, pick(w, dialErrors))
				return
			}
			peer := peerTraits{direct: w.direct, onTCP: true, instance: 1}
			if w.foreign {
				peer = peerTraits{foreign: true}
			} else if a.resume && w.oneIn(30) {
				peer.instance++
			}
			w.tell(s, event{kind: evConnected, attempt: a.attempt, peer: peer})
		})
	})
}

// cross delivers a message of the handshake, even late, or else loses it until the dialer gives up.
func (w *world) cross(wr *wire, deliver func()) {
	if w.oneIn(10) {
		deliver = func() { w.fail(w.dialer, wr, errNoAnswer) }
	}
	w.later(deliver)
}

func (w *world) answer(wr *wire, ev event) {
	ev.attempt = wr.ids[w.dialer]
	w.cross(wr, func() { w.tell(w.dialer, ev) })
}

// ping lets a dialer's ping be answered, or not. A listener's is an alarm.
func (w *world) ping(s *side, wr *wire) {
	id := wr.ids[w.dialer]
	switch {
	case w.oneIn(8):
	case s != w.dialer:
		w.later(func() { w.tell(w.dialer, event{kind: evAlarm, attempt: id}) })
	default:
		w.later(func() {
			w.arrived += uint64(count(w.oneIn(4)))
			w.tell(s, event{kind: evReport, attempt: id, report: report{out: flow{w.arrived, w.random.Uint64N(2 * link.MaxZeros)}}})
		})
	}
}

// receiveCommit is the listener's table of sessions.
func (w *world) receiveCommit(wr *wire, a action) {
	s := w.listener
	switch {
	case w.closed:
		w.answer(wr, event{kind: evRefused, err: verdictError(codec.Busy, "closed")})
	case s != nil && s.ended && s.finished:
		w.answer(wr, event{kind: evPeerFinished})
	case s != nil && s.ended:
		w.answer(wr, event{kind: evRefused, err: verdictError(codec.Unknown, "")})
	default:
		if s == nil {
			must(!a.resume, "a session was resumed before it was confirmed")
			s = newSide("listener")
			w.listener = s
		}
		if wr.failed[s] != nil {
			w.later(func() { w.fail(w.dialer, wr, errBroken) })
			return
		}
		if wr.ids[s] == 0 {
			wr.ids[s] = s.machine.newAttempt()
			s.links[wr.ids[s]] = wr
		}
		ev := event{kind: evCommitted, attempt: wr.ids[s], path: wr.path, generation: a.generation}
		if a.kind == doJoin {
			ev.kind = evJoined
		}
		w.tell(s, ev)
	}
}

// setTimer lets the timer fire even if it has been stopped, as a real one may. Long ones wait more draws.
func (w *world) setTimer(s *side, a action) {
	must(a.after > 0, "a timer has no duration")
	s.timers[a.timer] = a.attempt
	due := w.now.Add(a.after)
	var fire func()
	fire = func() {
		live := s.timers[a.timer] == a.attempt
		if live && (a.timer == timerResume && !w.oneIn(60) || a.after >= headStart && !w.oneIn(3)) {
			w.later(fire)
			return
		}
		if live {
			s.timers[a.timer] = 0
			if due.After(w.now) {
				w.now = due
			}
		}
		w.tell(s, event{kind: evTimer, attempt: a.attempt})
	}
	w.later(fire)
}
