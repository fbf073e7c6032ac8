package calls

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestSessionsAreLoadedByTheirSpeed(t *testing.T) {
	slow := &Session{carrier: new(carrier), meter: meter{busy: 4, moved: 1}}
	fast := &Session{carrier: new(carrier), meter: meter{busy: 1, moved: 1}}
	sessions := []*Session{slow, fast}
	require.Same(t, fast, soonestFree(sessions, 0), "a lone caller gets the fastest")
	fast.meter.answeredAt = time.Second
	require.Same(t, slow, soonestFree(sessions, time.Second), "and now and then another")
	for range 50 {
		soonestFree(sessions, 0).meter.backlog++
	}
	require.Equal(t, []int{10, 40}, []int{slow.meter.backlog, fast.meter.backlog})
}
