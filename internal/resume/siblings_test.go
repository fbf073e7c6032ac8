package resume

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/internal/link"
)

func TestPathsAreDealtOut(t *testing.T) {
	for _, c := range []struct {
		paths int
		hands [][]int
	}{
		{1, [][]int{{0}, {0}}},
		{2, [][]int{{0}, {1}, {0}}},
		{5, [][]int{{0, 2, 4}, {1, 3}}},
	} {
		var paths []path
		for i := range c.paths {
			paths = append(paths, path{provider: rdmaPath.provider, addr: fmt.Sprint("192.0.2.", i, ":7")})
		}
		known := append([]path{tcpPath}, paths...)
		slices.Reverse(known) // as a name's answers may be
		for index, want := range c.hands {
			h := assignment{index, len(c.hands)}
			var got []int
			for i, p := range paths {
				if h.includes(p, known) {
					got = append(got, i)
				}
			}
			require.Equal(t, want, got)
			require.True(t, h.includes(tcpPath, known))
		}
	}
}

// newSibling returns a session that is up on rdmaPath, which is its own.
func newSibling(t *testing.T, others ...path) *script {
	s := newScript(t, peerTraits{}, append([]path{rdmaPath}, others...)...)
	s.machine.dialing.assignment = assignment{0, 1 + len(others)}
	s.now = s.now.Add(time.Second)
	return s
}

func TestASiblingLeavesItsPathAndReturns(t *testing.T) {
	s := newSibling(t, otherPath)
	other := s.fallSilent()
	s.answer(other, 0, report{})
	s.fire(timerTest)
	s.answer(other, 0, report{})
	s.establish(action{attempt: other})

	back := s.connect()
	require.Equal(t, rdmaPath, back.path, "it returns to its own path")
	s.establish(back)
	require.Zero(t, s.machine.timers[timerPause], "and stays there")
}

func TestASiblingHurriesToAnotherPath(t *testing.T) {
	for next, want := range map[path]time.Duration{otherPath: floorWithOthers, tcpPath: headStart} {
		s := newSibling(t, next)
		s.lose(link.Delivered)
		require.Equal(t, rdmaPath, s.dial().path)
		require.Equal(t, want, s.take(doSetTimer).after, "the head start before %v", next)

		s.fire(timerHeadStart)
		for _, l := range slices.Clone(s.machine.links) {
			s.tell(event{kind: evFailed, attempt: l.id, err: errBroken})
		}
		s.dial()
		require.Equal(t, headStart, s.take(doSetTimer).after, "in an outage nothing hurries")
	}
}
