package calls

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestTrunksAreLoadedByTheirSpeed(t *testing.T) {
	slow := &Trunk{carrier: new(carrier), meter: meter{busy: 4, moved: 1}}
	fast := &Trunk{carrier: new(carrier), meter: meter{busy: 1, moved: 1}}
	trunks := []*Trunk{slow, fast}
	require.Same(t, fast, soonestFree(trunks, 0), "a lone caller gets the fastest")
	fast.meter.answeredAt = time.Second
	require.Same(t, slow, soonestFree(trunks, time.Second), "and now and then another")
	for range 50 {
		soonestFree(trunks, 0).meter.backlog++
	}
	require.Equal(t, []int{10, 40}, []int{slow.meter.backlog, fast.meter.backlog})
}
