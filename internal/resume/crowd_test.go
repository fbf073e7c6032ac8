package resume

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestARoundTripInACrowdDoesNotCount(t *testing.T) {
	const alone, crowded = 100 * time.Microsecond, 50 * time.Millisecond
	var table roundTripTable
	now := time.Now()
	assert.Equal(t, crowded, table.note(rdmaPath, crowded, now))
	assert.Equal(t, alone, table.note(rdmaPath, alone, now))
	assert.Equal(t, alone, table.note(rdmaPath, crowded, now.Add(recentFor)))
	assert.Equal(t, crowded, table.note(tcpPath, crowded, now), "each path has its own")

	assert.Equal(t, crowded, table.note(rdmaPath, crowded, now.Add(2*recentFor)), "the route may have changed")
	assert.Len(t, table.entries, 1, "paths that are no longer dialed are forgotten")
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

func TestASilentLinkWaitsForTheVerdictOnItsPath(t *testing.T) {
	silent := func() (*script, attempt) {
		s := newScript(t, peerTraits{onTCP: true}, rdmaPath, otherPath)
		id := s.machine.active().id
		s.tell(event{kind: evSilent, attempt: id, company: true})
		require.Zero(t, s.machine.timers[timerPause], "it looks for a witness of its own")
		return s, id
	}
	s, id := silent()
	s.tell(event{kind: evConvicted, attempt: id})
	assert.Equal(t, errPathSilent, s.take(doDrop).err)
	assert.False(t, s.wants(doConvict), "a verdict is not passed on")
	assert.Equal(t, otherPath, s.dial().path)

	s, id = silent()
	s.fire(timerVerdict)
	assert.Equal(t, otherPath, s.dial().path, "without a verdict it holds its own trial")
	assert.Equal(t, id, s.machine.active().id)

	s, id = silent()
	s.tell(event{kind: evUntried, attempt: id})
	assert.Equal(t, otherPath, s.dial().path, "at once, if none is to come")
}

func TestAVerdictIsSharedOnlyWhileThePathStaysSilent(t *testing.T) {
	d := &dialer{target: t.Name()}
	var listener uint16
	suspect := func(p path) (*candidate, bool) {
		c, s := &candidate{id: 1, path: p}, &Session{cfg: new(Config), dialer: d}
		c.peer.Hello.Instance = listener
		c.session.Store(s)
		return c, s.suspectLocked(c)
	}
	first, company := suspect(rdmaPath)
	assert.False(t, company)
	second, company := suspect(rdmaPath)
	assert.True(t, company)
	elsewhere, company := suspect(otherPath)
	assert.False(t, company, "each path has its own")

	second.leaveSuspicionLocked(foundAlive)
	late, company := suspect(rdmaPath)
	assert.False(t, company, "the path has spoken since the first fell silent")
	first.leaveSuspicionLocked(foundSilent)
	assert.Contains(t, suspicions.byKey, late.suspicion.key, "so the verdict on that one is not for others")

	heir, _ := suspect(rdmaPath)
	late.leaveSuspicionLocked(foundNothing)
	assert.Same(t, heir, heir.suspicion.tried, "a trial does not end with its link")

	listener++
	balanced, company := suspect(rdmaPath)
	assert.False(t, company, "another listener at the address may only be paused")
	for _, c := range []*candidate{heir, balanced, elsewhere} {
		c.leaveSuspicionLocked(foundNothing)
	}
	assert.Empty(t, suspicions.byKey)
}
