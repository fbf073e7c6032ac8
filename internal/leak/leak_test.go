package leak

import (
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

func TestOnlyAGoroutineThatStaysIsALeak(t *testing.T) {
	synctest.Test(t, func(t *testing.T) { // the waiting then takes no time
		require.NoError(t, Goroutines())
		stop := make(chan struct{})
		go func() { <-stop }()
		require.ErrorContains(t, Goroutines(), "TestOnlyAGoroutineThatStaysIsALeak")
		require.NoError(t, Goroutines(goleak.IgnoreCurrent()))
		close(stop)
		require.NoError(t, Goroutines())
	})
}
