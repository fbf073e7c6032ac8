package transport

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/internal/resume"
)

func TestGauge(t *testing.T) {
	cramped := newGauge(resume.Cramped, 0)
	require.False(t, cramped.tooSmall(heavyLoad-1))
	require.False(t, cramped.tick(heavyLoad-1, heavySpan))
	require.False(t, cramped.tooSmall(2*heavyLoad-2), "a trickle never adds up")
	require.True(t, cramped.tooSmall(2*heavyLoad))
	require.False(t, cramped.tooSmall(2*heavyLoad+1), "it does not ask at every frame")

	roomy := newGauge(resume.Roomy, 0)
	require.False(t, roomy.tooSmall(heavyLoad))
	require.False(t, roomy.tick(heavyLoad, lightSpan))
	require.False(t, roomy.tick(heavyLoad+1, 2*lightSpan-1))
	require.True(t, roomy.tick(heavyLoad+2, 2*lightSpan))

	fixed := newGauge(resume.Fixed, 0)
	require.False(t, fixed.tooSmall(1<<60) || fixed.tick(0, time.Hour))
}
