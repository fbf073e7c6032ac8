package ibv

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/verbs"
)

// Whatever a host lacks, the provider says which it is and what to do.
func TestUnavailable(t *testing.T) {
	p := Provider()
	require.Equal(t, "rdma", p.Name())
	require.Equal(t, p, Provider())

	// No host has this device, so nothing is bound or sent.
	path := verbs.PathOptions{Device: "no-such-device"}
	_, listenErr := p.Listen(":0", verbs.ListenOptions{Path: path})
	_, resolveErr := p.Resolve(t.Context(), "127.0.0.1:1", path)
	for _, err := range []error{listenErr, resolveErr} {
		require.Regexp(t, "^RDMA is not available.*(install rdma-core|CGO_ENABLED=1|use a tcp:// address|64-bit)|"+
			"^no RDMA device.*(rdma link add|this host has)", err)
		if os.Getenv("XPRT_TEST_RDMA") != "" {
			require.ErrorIs(t, err, verbs.ErrNoDevice)
			require.ErrorContains(t, err, `"no-such-device"`)
		}
	}
}
