//go:build linux && cgo

package suite

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/bench/internal/ideal"
)

func TestIdeal(t *testing.T) {
	if os.Getenv("XPRT_TEST_GUEST") != "" {
		t.Skip("it does not use the device")
	}
	r := report[IdealReport](t, "ideal -rounds 1 -duration 2ms")
	require.Contains(t, r.Machine, "not hardware")
	require.Len(t, r.Points, len(ideal.Cases()))
	for _, p := range r.Points {
		require.Positive(t, p.Nanos, p.Case)
	}
}
