package rpc

import (
	"fmt"
	"log/slog"
	"net"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/verbs"
)

func TestHealthChecksAreQuiet(t *testing.T) {
	plain := device{"tcp-onc", tcpDevice.make, "onc://127.0.0.1:0"}
	for _, cfg := range []Config{{}, {TLS: testAuthority().config("server")}} {
		each(t, []device{tcpDevice, streamDevice, plain}, func(t *testing.T, r *rig) {
			log := r.logWarnings()
			s := r.listen(cfg)
			for _, linger := range []int{-1, 0} {
				check := must(net.Dial("tcp", s.Addr().String()))
				if r.name != tcpDevice.name { // so that it is a read which meets the end
					eventually(t, "the check is accepted", func() bool { return s.Stats().Handshakes == 1 })
				}
				require.NoError(t, check.(*net.TCPConn).SetLinger(linger))
				require.NoError(t, check.Close())
				eventually(t, "the check is over", func() bool { return s.Stats().Handshakes == 0 })
			}
			require.NoError(t, count(r.ctx(), r.dial(cfg), 1, 0))
			require.Equal(t, 1, s.Stats().Clients)
			require.Zero(t, s.Stats().Refused)
			require.Empty(t, log.String())
		})
	}
}

// noRDMA is the real provider of a build without cgo.
type noRDMA struct{ verbs.Provider }

func (noRDMA) Name() string { return "rdma" }

func (noRDMA) Listen(string, verbs.ListenOptions) (verbs.Listener, error) {
	return nil, fmt.Errorf("%w: built without cgo", verbs.ErrUnsupported)
}

func TestBuildWithoutRDMAStartsWithoutAWarning(t *testing.T) {
	r := newRig(t, tcpDevice)
	log := r.logFrom(slog.LevelInfo)
	r.addr, r.links.Provider = "127.0.0.1:0", noRDMA{}
	require.Contains(t, r.listen(Config{}).Stats().Fallback, "without cgo")
	eventually(t, "the log says why", func() bool { return strings.Contains(log.String(), "without cgo") })
	require.NotContains(t, log.String(), "WARN")
}
