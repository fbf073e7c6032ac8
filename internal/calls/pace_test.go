package calls

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestSessionsAreLoadedByTheirPace(t *testing.T) {
	slow := &Session{carrier: new(carrier), pace: pace{busy: 4, moved: 1}}
	fast := &Session{carrier: new(carrier), pace: pace{busy: 1, moved: 1}}
	sessions := []*Session{slow, fast}
	require.Same(t, fast, soonestFree(sessions, 0), "a lone caller gets the fastest")
	fast.pace.answeredAt = time.Second
	require.Same(t, slow, soonestFree(sessions, time.Second), "and now and then another")
	for range 50 {
		soonestFree(sessions, 0).pace.backlog++
	}
	require.Equal(t, []int{10, 40}, []int{slow.pace.backlog, fast.pace.backlog})
}
