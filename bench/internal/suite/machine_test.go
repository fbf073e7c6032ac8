package suite

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestMachineNamesTheGuestsDevice(t *testing.T) {
	t.Setenv("XPRT_TEST_GUEST", "1")
	for driver, want := range map[string]string{"rxe": "Soft-RoCE", "siw": "software iWARP"} {
		t.Setenv("XPRT_TEST_DRIVER", driver)
		require.Contains(t, Machine(), want)
	}
}
