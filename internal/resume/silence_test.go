package resume

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/internal/link"
)

// fallSilent has the active link go silent, and returns the new one on which the session asks.
func (s *script) fallSilent() attempt {
	s.now = s.now.Add(time.Second) // to a test, the zero time means that nothing is asked
	s.tell(event{kind: evSilent, attempt: s.machine.active().id, timeout: s.machine.floor()})
	return s.join()
}

// answer replies to the question that has just been asked on other, and reports whether that moves the session.
func (s *script) answer(other attempt, took time.Duration, r report) (moved bool) {
	s.Helper()
	require.Equal(s, other, s.take(doPing).attempt)
	s.now = s.now.Add(took)
	s.tell(event{kind: evReport, attempt: other, report: r})
	return s.wants(doDrop)
}

func TestAPeerThatSlowsDownIsNoSilentPath(t *testing.T) {
	const stall = 4 * floorAlone
	s := newScript(t, peerTraits{onTCP: true}, rdmaPath, otherPath)
	other := s.fallSilent()
	s.answer(other, time.Millisecond, report{})
	s.fire(timerTest)
	require.False(t, s.answer(other, stall, report{}), "a slow answer condemned the link")
	assert.Equal(t, stall, s.take(doSetTimer).after, "the silent link gets as long as the other took")

	s.fire(timerTest)
	assert.True(t, s.answer(other, stall, report{}), "a peer that is always slow must not hide a silent path")
}

func TestALinkStaysWhileItsBytesArrive(t *testing.T) {
	s := newScript(t, peerTraits{onTCP: true}, rdmaPath, otherPath)
	other := s.fallSilent()
	var r report
	for r.out.arrived = range uint64(100) {
		require.False(t, s.answer(other, 0, r), "the link was left while its bytes were arriving")
		s.fire(timerTest)
	}
	assert.True(t, s.answer(other, 0, r))
}

func TestWhatIsOnALinkGetsTimeToCross(t *testing.T) {
	const ms, probe = time.Millisecond, link.MaxZeros
	timed := timing{roundTrip: ms, probeTime: 2 * ms}
	for name, c := range map[string]struct {
		timing timing
		report report
		want   time.Duration
		double bool
	}{
		"nothing":             {timed, report{}, floorAlone, false},
		"an upload":           {timed, report{out: flow{pending: 8 * probe}}, floorAlone + 16*ms, true},
		"a download":          {timed, report{in: flow{pending: 8 * probe}}, floorAlone + 16*ms, true},
		"on a shared path":    {timed, report{out: flow{pending: 8 * probe}, sharers: 2}, floorAlone + 48*ms, true},
		"at a better average": {timed, report{out: flow{1000 * probe, 8 * probe}}, floorAlone + 8*ms, false},
		"with no probe":       {timing{roundTrip: ms}, report{out: flow{pending: 3 * handshakeRoom}}, floorAlone + 3*ms, false},
		"bulk, doubled":       {timing{probeTime: ms, doublings: 2}, report{out: flow{pending: 2 * probe}}, 4 * (floorAlone + 2*ms), true},
		"little, doubled":     {timing{probeTime: ms, doublings: 2}, report{out: flow{pending: probe}}, floorAlone + ms, false},
		"a wild claim":        {timing{probeTime: time.Hour, doublings: 99}, report{in: flow{pending: 1 << 32}}, time.Hour, true},
	} {
		s := newScript(t, peerTraits{onTCP: true}, rdmaPath, otherPath)
		s.machine.active().timing = c.timing
		other := s.fallSilent()
		s.answer(other, 0, c.report)
		assert.InDelta(t, c.want, s.take(doSetTimer).after, float64(time.Microsecond), name)
		s.fire(timerTest)
		s.answer(other, 0, c.report)
		assert.Equal(t, c.double, s.take(doFailPath).double, name)
	}
}

func TestLinksThatFallSilentLaterShareTheRateToo(t *testing.T) {
	s := newScript(t, peerTraits{onTCP: true}, rdmaPath, otherPath)
	s.machine.active().timing.probeTime = time.Millisecond
	other, r := s.fallSilent(), report{out: flow{pending: 100 * link.MaxZeros}}
	s.answer(other, 0, r)
	s.fire(timerTest)
	r.sharers = 2
	require.False(t, s.answer(other, 0, r))
	assert.Equal(t, 200*time.Millisecond, s.take(doSetTimer).after)
}

func TestEachLinkHasTheFloorOfItsOwnPath(t *testing.T) {
	s := newScript(t, peerTraits{}, rdmaPath, otherPath)
	assert.Equal(t, floorAlone, s.take(doWatch).after)
	s.timing.roundTrip = 80 * time.Millisecond
	s.lose(link.Delivered)
	s.establish(s.connect())
	assert.Equal(t, floorTrips*s.timing.roundTrip, s.take(doWatch).after)
}

func TestAFarPathIsNotOvertakenDuringItsProbe(t *testing.T) {
	const roundTrip = 400 * time.Millisecond
	s := &script{T: t, machine: machine{dialing: new(dialing)}, paths: []path{rdmaPath, otherPath}}
	s.tell(event{kind: evStart})
	id := s.dial().attempt
	s.now = s.now.Add(roundTrip)
	s.tell(event{kind: evConnected, attempt: id})
	assert.Equal(t, headStart+roundTrip, s.take(doSetTimer).after)
}

func TestAStandbyThatIsReplacedHasNotFailed(t *testing.T) {
	s := newScript(t, peerTraits{}, rdmaPath)
	old := s.addStandby()
	s.paths, s.machine.dialing.known = []path{rdmaPath, otherPath}, []path{rdmaPath, otherPath}
	s.tell(event{kind: evHeard, attempt: s.machine.active().id})
	s.tell(event{kind: evProven, attempt: s.connect().attempt})
	s.take(doJoin)
	s.tell(event{kind: evFailed, attempt: old, err: errBroken})
	assert.Equal(t, errDisplaced, s.take(doDrop).err)
}

func TestWhichFirstLinksAreTimed(t *testing.T) {
	start := func(standby bool, known timing, paths ...path) (*script, attempt) {
		s := &script{T: t, machine: machine{dialing: &dialing{standby: standby}}, paths: paths}
		s.tell(event{kind: evStart})
		id := s.dial().attempt
		s.tell(event{kind: evConnected, attempt: id, timing: known})
		return s, id
	}
	probed := func(s *script, _ attempt) bool { return s.wants(doProbe) }
	assert.False(t, probed(start(false, timing{}, rdmaPath)), "it has nowhere to go")
	assert.False(t, probed(start(false, timing{}, tcpPath, tcpPath)), "a fallback")
	assert.False(t, probed(start(true, timing{probeTime: 1}, rdmaPath)), "the path's probe time is known")
	assert.True(t, probed(start(false, timing{}, rdmaPath, tcpPath)))

	s, id := start(true, timing{}, rdmaPath)
	s.take(doProbe)
	s.tell(event{kind: evFailed, attempt: id, err: errBroken})
	s.connect()
	assert.True(t, s.wants(doCommit), "the dial goes on without the measurement")

	s, _ = start(true, timing{}, rdmaPath)
	s.tell(event{kind: evGiveUp, err: context.DeadlineExceeded})
	assert.ErrorIs(t, s.take(doEnd).err, context.DeadlineExceeded)
	assert.ErrorContains(t, s.take(doEnd).err, "MTU")
}
