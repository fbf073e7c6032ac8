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
			h := hand{index, len(c.hands)}
			var got []int
			for i, p := range paths {
				if h.holds(p, known) {
					got = append(got, i)
				}
			}
			require.Equal(t, want, got)
			require.True(t, h.holds(tcpPath, known))
		}
	}
}

// newSibling returns a session that is up on rdmaPath, which is its own.
func newSibling(t *testing.T, others ...path) *script {
	s := newScript(t, peerTraits{}, append([]path{rdmaPath}, others...)...)
	s.machine.dialing.hand = hand{0, 1 + len(others)}
	s.now = s.now.Add(time.Second)
	return s
}

func TestASiblingsAnswerMovesASilentSession(t *testing.T) {
	third := path{provider: rdmaPath.provider, addr: "192.0.2.3:7", route: route{order: 2}}
	s := newSibling(t, otherPath, third)
	suspect := s.machine.active().id
	s.tell(event{kind: evSilent, attempt: suspect})
	require.Equal(t, rdmaPath, s.take(doAskSiblings).path)
	s.tell(event{kind: evVouched, path: third})
	witness := s.connect()
	require.Equal(t, third, witness.path, "the path that has answered goes first")
	s.tell(event{kind: evProven, attempt: witness.attempt})
	s.tell(event{kind: evConfirmed, attempt: witness.attempt})
	s.take(doPing)
	s.tell(event{kind: evHeard, attempt: witness.attempt})
	require.True(t, s.wants(doCommit), "it waits for a second answer")
	s.establish(witness)

	back := s.connect()
	require.Equal(t, rdmaPath, back.path, "it returns to its own path")
	s.tell(event{kind: evProven, attempt: back.attempt})
	s.establish(back)
	require.Zero(t, s.machine.timers[timerPause], "and stays there")
}

func TestASiblingsAnswerCutsAHeadStartShort(t *testing.T) {
	s := newSibling(t, otherPath)
	s.lose(link.Delivered)
	require.Equal(t, rdmaPath, s.dial().path)
	s.take(doAskSiblings)
	s.tell(event{kind: evVouched, path: otherPath})
	require.Equal(t, otherPath, s.take(doDial).path)
}
