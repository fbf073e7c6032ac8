//go:build linux && cgo

package standin_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/internal/standin"
	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs"
)

func TestAdapterServesAProcessThatChangesItsUser(t *testing.T) {
	onStandin(t, standin.Mlx5, standin.Copy, "", func() {
		leakless(t, "BeforeAnyUse", func(t *testing.T) {
			require.NoError(t, standin.ChangeUser())
			streams(t, transport.ShareNever, false)
		})
		leakless(t, "WhileConnected", func(t *testing.T) {
			ln := listen(t, host, config())
			client, server := connect(t, ln, ln.URL(), config())
			for turn := range 3 {
				require.NoError(t, standin.ChangeUser())
				require.Eventually(t, func() bool { return client.Stats().Reconnects > uint64(turn) }, waitLimit, time.Millisecond)
				require.NoError(t, echo(client, server, noise(make([]byte, 100_000), turn), func() {}))
			}
			connect(t, ln, ln.URL(), config())
		})
		leakless(t, "AnIdleListenerIsTold", func(t *testing.T) {
			ln, err := provider.Listen(host+":0", verbs.ListenOptions{})
			require.NoError(t, err)
			defer time.AfterFunc(waitLimit, func() { _ = ln.Close() }).Stop()
			require.NoError(t, standin.ChangeUser())
			_, _, err = ln.Next()
			assert.ErrorIs(t, err, verbs.ErrDeviceGone)
			assert.ErrorContains(t, err, "changed its user")
			require.NoError(t, ln.Close())

			again, err := provider.Listen(ln.Addr().String(), verbs.ListenOptions{})
			require.NoError(t, err, "its port is free")
			require.NoError(t, again.Close())
		})
	})
}

func TestSoftwareDeviceSaysWhyAChangeOfUserLosesIt(t *testing.T) {
	onStandin(t, standin.SoftRoCE, standin.Copy, "", func() {
		const fix = "start the program as its final user"
		ln := listen(t, host, config())
		t.Run("WorksBefore", func(t *testing.T) {
			client, server := connect(t, ln, ln.URL(), config())
			require.NoError(t, echo(client, server, []byte("hello"), func() {}))
		})
		plain, err := transport.Listen(":0", config())
		require.NoError(t, err)
		defer plain.Close()
		require.Empty(t, plain.Stats().Fallback)

		require.NoError(t, standin.ChangeUser())
		assert.EventuallyWithT(t, func(c *assert.CollectT) {
			assert.Contains(c, plain.Stats().Fallback, fix)
		}, waitLimit, time.Millisecond)
		_, err = transport.Dial(limitedContext(t), ln.URL(), config())
		assert.ErrorIs(t, err, verbs.ErrNoDevice)
		assert.ErrorContains(t, err, fix)
		_, err = transport.Listen("rdma://"+host+":0", config())
		assert.ErrorContains(t, err, fix)
	})
}

func TestRefusedPostNamesTheChangeOfUser(t *testing.T) {
	onStandin(t, standin.SoftRoCE, standin.Copy, "", func() {
		ep, err := provider.Resolve(limitedContext(t), host+":7000", verbs.PathOptions{})
		require.NoError(t, err)
		qp, _ := newQP(t, ep)
		require.NoError(t, standin.ChangeUser())
		_, err = qp.PostSend([]verbs.SendWR{{}})
		assert.ErrorContains(t, err, "changed its user")
	})
}
