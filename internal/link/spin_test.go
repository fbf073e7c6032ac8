package link

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestSpinningResumesAfterATimeAndNotACountOfWaits(t *testing.T) {
	p := &poller{dom: new(Domain), wakes: new(wakeCounter)}
	p.spinAfter.Store(Now() + time.Hour)
	for range 2 * maxPenalty {
		require.False(t, p.worthSpinning())
	}
	p.spinAfter.Store(Now())
	require.True(t, p.worthSpinning())
}
