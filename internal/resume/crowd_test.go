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
	assert.Equal(t, alone, table.note(rdmaPath, crowded, now.Add(roundTripLife)))
	assert.Equal(t, crowded, table.note(tcpPath, crowded, now), "each path has its own")

	assert.Equal(t, crowded, table.note(rdmaPath, crowded, now.Add(2*roundTripLife)), "the route may have changed")
	assert.Len(t, table.best, 1, "paths that are no longer dialed are forgotten")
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
		paths: []path{rdmaPath, tcpPath}, peer: peerTraits{probes: true, joins: true},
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
