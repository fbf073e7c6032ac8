package resume

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/internal/link"
)

func TestAPathIsTimedByItsBest(t *testing.T) {
	const alone, crowded = 100 * time.Microsecond, 50 * time.Millisecond
	var d destination
	now := time.Now()
	measure := func(p path, roundTrip, probe time.Duration) timing {
		c := &candidate{path: p}
		if probe > 0 {
			c.probed.took, c.probed.bytes = probe, link.MaxZeros/2
		}
		d.measure(c, roundTrip, now)
		return c.timing
	}
	assert.Equal(t, timing{roundTrip: crowded}, measure(rdmaPath, crowded, 0))
	want := timing{roundTrip: alone, probeTime: 4 * alone}
	assert.Equal(t, want, measure(rdmaPath, alone, 3*alone))
	now = now.Add(recentFor)
	assert.Equal(t, want, measure(rdmaPath, crowded, crowded))
	assert.Equal(t, want, measure(rdmaPath, crowded, 0), "a link need not be probed itself")
	assert.Equal(t, timing{roundTrip: crowded}, measure(tcpPath, crowded, 0), "each path has its own")

	d.resetTiming(rdmaPath, true, now)
	assert.Equal(t, timing{roundTrip: crowded, doublings: 1}, measure(rdmaPath, crowded, 0), "a failed test may mean that it has slowed down")
	now = now.Add(2 * recentFor)
	assert.Equal(t, timing{roundTrip: 2 * crowded}, measure(rdmaPath, 2*crowded, 0), "the route may have changed")
	assert.Len(t, d.timings.byKey, 1, "paths that are no longer dialed are forgotten")
}

func TestADestinationGoesWithItsLastSession(t *testing.T) {
	key := destinationKey{target: t.Name()}
	first, second := holdDestination(key), holdDestination(key)
	assert.Same(t, first, second)
	first.release()
	assert.Contains(t, destinations.byKey, key)
	second.release()
	assert.NotContains(t, destinations.byKey, key)
}

func TestAStandbyIsReplacedAfterTheCrowdHasMoved(t *testing.T) {
	pause := func(s *script) time.Duration {
		for _, a := range s.actions {
			if a.kind == doSetTimer && a.timer == timerPause {
				return a.after
			}
		}
		require.FailNow(t, "no dial is planned")
		return 0
	}
	s := &script{
		T: t, machine: machine{resumeWindow: time.Minute, dialing: &dialing{standby: true}},
		paths: []path{rdmaPath, tcpPath}, peer: peerTraits{},
	}
	s.tell(event{kind: evStart})
	s.establish(s.connect())
	assert.Equal(t, minBackoff, pause(s), "the first standby has no reason to wait")

	standby := s.connect()
	s.tell(event{kind: evProven, attempt: standby.attempt})
	s.tell(event{kind: evConfirmed, attempt: standby.attempt})
	s.take(doStandBy)
	s.lose(0)
	s.establish(standby)
	assert.Equal(t, afterMove, pause(s))
}

func TestASilentLinkWaitsForAnotherTestOfItsPath(t *testing.T) {
	silent := func() (*script, attempt) {
		s := newScript(t, peerTraits{onTCP: true}, rdmaPath, otherPath)
		id := s.machine.active().id
		s.tell(event{kind: evSilent, attempt: id, timeout: floorAlone, pathUnderTest: true})
		require.Zero(t, s.machine.timers[timerPause], "it dials for a test of its own")
		return s, id
	}
	s, id := silent()
	s.tell(event{kind: evPathFailed, attempt: id})
	assert.Equal(t, errPathSilent, s.take(doDrop).err)
	assert.False(t, s.wants(doFailPath), "a test result is not passed on")
	assert.Equal(t, otherPath, s.dial().path)

	s, id = silent()
	s.fire(timerOtherTest)
	assert.Equal(t, otherPath, s.dial().path, "without a result it makes its own test")
	assert.Equal(t, id, s.machine.active().id)
}

func TestATestResultIsSharedOnlyWhileThePathStaysSilent(t *testing.T) {
	d := holdDestination(destinationKey{target: t.Name()})
	defer d.release()
	silent := func(key silenceKey, underTest bool, why string) *candidate {
		c := new(candidate)
		assert.Equal(t, underTest, d.noteSilent(c, key), why)
		return c
	}
	key := silenceKey{path: rdmaPath}
	first, second := silent(key, false, "it is the first"), silent(key, true, "it is the second")
	elsewhere := silent(silenceKey{path: otherPath}, false, "each path has its own")
	balanced := silent(silenceKey{path: rdmaPath, listener: 1}, false, "another listener at the address may only be paused")
	assert.ElementsMatch(t, []*candidate{first, second}, d.linksOnFailedPath(first))
	assert.Equal(t, 1, d.silentBeside(second))

	d.endSilence(second, true)
	assert.Empty(t, d.linksOnFailedPath(first), "the path has spoken since the first fell silent")
	late := silent(key, false, "no test holds for it")
	d.endSilence(late, false)
	last := silent(key, false, "the tested link has gone")
	for _, c := range []*candidate{first, last, balanced, elsewhere} {
		d.endSilence(c, false)
	}
	assert.Empty(t, d.silences)
}
