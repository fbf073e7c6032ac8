package resume

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/verbstest"
)

func TestEveryOrderOfEvents(t *testing.T) {
	orders := uint64(100_000)
	if testing.Short() {
		orders = 5000
	}
	seed, seen := verbstest.Seed(t), make(map[string]int)
	broken := func(w *world) (rule any) {
		defer func() { rule = recover() }()
		w.play()
		return nil
	}
	for n := range orders {
		if broken(newWorld(seed, n, seen)) != nil {
			w := newWorld(seed, n, seen)
			w.trace = []string{}
			rule := broken(w)
			t.Fatalf("order %d: %v, after:\n%s", n, rule, strings.Join(w.trace, "\n"))
		}
	}
	t.Log(seen)
	for _, what := range []string{
		"a request is repeated",
		"a probe", "a working link is displaced", "a stale commit", "the listener has finished", "the window passes",
		"the listener is gone", "a dial to the private port",
		"the standby takes over", "a silent link is left", "a test result is shared", "a return", "a move to its own path",
		string(Switched),
		string(LinkLost), string(Resumed), string(Moved), string(Closed),
	} {
		assert.Positive(t, seen[what], "never reached: %s", what)
	}
}

// A script drives a dialer's machine by hand.
type script struct {
	*testing.T
	machine machine
	paths   []path
	peer    peerTraits
	timing  timing // of the next link
	now     time.Time
	actions []action // not yet taken
}

// newScript returns a session that is up on the first of the paths.
func newScript(t *testing.T, peer peerTraits, paths ...path) *script {
	s := &script{T: t, machine: machine{resumeWindow: time.Minute, dialing: new(dialing)}, paths: paths, peer: peer}
	s.tell(event{kind: evStart})
	s.establish(s.connect())
	return s
}

func (s *script) tell(ev event) {
	ev.now = s.now
	s.actions = s.machine.step(&ev, nil)
}

func (s *script) wants(kind actionKind) bool {
	return slices.ContainsFunc(s.actions, func(a action) bool { return a.kind == kind })
}

func (s *script) take(kind actionKind) action {
	s.Helper()
	require.True(s, s.wants(kind), "no action of kind %d in %+v", kind, s.actions)
	return s.actions[slices.IndexFunc(s.actions, func(a action) bool { return a.kind == kind })]
}

func (s *script) fire(kind timerKind) {
	s.Helper()
	require.NotZero(s, s.machine.timers[kind], "the timer is not set")
	if kind == timerTest {
		s.now = s.now.Add(s.take(doSetTimer).after)
	}
	s.tell(event{kind: evTimer, attempt: s.machine.timers[kind]})
}

// dial goes on to the next dial.
func (s *script) dial() action {
	s.Helper()
	if !s.wants(doDial) && !s.wants(doLookUp) {
		s.fire(timerPause)
	}
	if s.wants(doLookUp) {
		s.tell(event{kind: evResolved, attempt: s.take(doLookUp).attempt, paths: s.paths})
	}
	return s.take(doDial)
}

func (s *script) connect() action {
	s.Helper()
	dial := s.dial()
	s.tell(event{kind: evConnected, attempt: dial.attempt, peer: s.peer})
	return dial
}

func (s *script) establish(dial action) {
	s.Helper()
	if s.wants(doProbe) {
		s.tell(event{kind: evProven, attempt: dial.attempt})
	}
	if !s.peer.foreign {
		s.take(doCommit)
		s.tell(event{kind: evConfirmed, attempt: dial.attempt})
	}
	s.take(doAttach)
	s.tell(event{kind: evAttached, attempt: dial.attempt, timing: s.timing})
	require.Equal(s, up, s.machine.state)
}

// addStandby has the session keep a standby from now on.
func (s *script) addStandby() attempt {
	s.machine.dialing.standby = true
	s.now = s.now.Add(time.Second)
	s.tell(event{kind: evHeard, attempt: s.machine.active().id})
	return s.join()
}

// join makes the next link that is dialed the standby.
func (s *script) join() attempt {
	s.Helper()
	id := s.connect().attempt
	s.take(doProbe)
	s.tell(event{kind: evProven, attempt: id})
	s.tell(event{kind: evConfirmed, attempt: id})
	return id
}

func (s *script) lose(activity link.Activity) {
	s.now = s.now.Add(time.Second)
	s.tell(event{kind: evFailed, attempt: s.machine.active().id, err: errBroken, activity: activity})
}

func TestWhichFailuresBringAProbe(t *testing.T) {
	for activity, probed := range map[link.Activity]bool{
		0:                          true, // the listener's data may be what is stuck
		link.Sent:                  true,
		link.Sent | link.Advanced:  true, // small messages pass the other way
		link.Advanced:              false,
		link.Sent | link.Delivered: false,
	} {
		s := newScript(t, peerTraits{}, rdmaPath)
		s.lose(activity)
		s.establish(s.connect()) // one failure shows nothing
		s.lose(activity)
		s.connect()
		assert.Equal(t, probed, s.wants(doProbe), "activity %03b", activity)
	}
}

func TestAnUnansweredProbeNamesTheMTU(t *testing.T) {
	s := newScript(t, peerTraits{}, rdmaPath)
	s.lose(0)
	s.establish(s.connect())
	s.lose(0)
	s.connect()
	s.fire(timerResume)
	err := s.take(doEnd).err
	assert.ErrorIs(t, err, ErrExpired)
	assert.ErrorContains(t, err, "MTU")
}

// A foreign listener knows no probe.
func TestWithoutProbesAPathThatCarriesNothingGoesLast(t *testing.T) {
	s := newScript(t, peerTraits{foreign: true}, rdmaPath, tcpPath)
	for range 3 { // the failure of an idle link says nothing of the path
		s.lose(0)
		s.establish(s.connect())
	}
	for _, want := range []path{rdmaPath, rdmaPath, tcpPath} {
		s.lose(link.Sent)
		dial := s.connect()
		require.Equal(t, want, dial.path)
		s.establish(dial)
	}
	assert.Contains(t, s.machine.stats.Fallback, "carries no data")
}

func TestAnOutageIsNotBlamedOnAbsentRDMA(t *testing.T) {
	s := newScript(t, peerTraits{}, rdmaPath, tcpPath)
	s.lose(link.Delivered)
	s.tell(event{kind: evFailed, attempt: s.dial().attempt, err: verbs.ErrNoDevice})
	s.fire(timerResume) // while TCP is still connecting
	assert.ErrorContains(t, s.take(doEnd).err, errBroken.Error())
}

func TestAStandbyThatFailsDuringItsTakeoverKeepsItsCause(t *testing.T) {
	for _, kind := range []eventKind{evStopped, evFailed} {
		s := newScript(t, peerTraits{}, rdmaPath)
		standby := s.addStandby()
		s.lose(0)
		s.tell(event{kind: kind, attempt: standby, err: errBroken})
		s.fire(timerResume)
		assert.ErrorContains(t, s.take(doEnd).err, errUnconfirmed.Error()+": "+errBroken.Error())
	}
}

func TestFalseAlarmsDoNotPutOffABetterPath(t *testing.T) {
	s := newScript(t, peerTraits{onTCP: true}, tcpPath)
	s.paths, s.machine.dialing.known = []path{rdmaPath, tcpPath}, []path{rdmaPath, tcpPath}
	active := s.machine.active().id
	for _, left := range []time.Duration{upgradeFirst, upgradeFirst / 2, minBackoff} {
		s.tell(event{kind: evSilent, attempt: active})
		s.tell(event{kind: evHeard, attempt: active})
		assert.Equal(t, left, s.take(doSetTimer).after)
		s.now = s.now.Add(upgradeFirst / 2)
	}
}
