//go:build linux && cgo

package ibv

import (
	"context"
	"net/netip"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"go.uber.org/atomic"
)

func TestDeadHostLeavesPlacesForOthers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := newDialLimiter()
		ctx, cancel := context.WithCancel(t.Context())
		kernelGivesUp := make(chan struct{})
		var entered atomic.Int32
		flood := func(host netip.Addr) {
			for range 2 * maxDials {
				go l.do(ctx, host, func() {
					entered.Inc()
					<-kernelGivesUp
				})
			}
			synctest.Wait()
		}
		host := netip.MustParseAddr("192.0.2.1")
		flood(host)
		assert.EqualValues(t, maxDialsPerHost, entered.Load(), "connects to one dead host")

		var connected atomic.Bool
		go l.do(ctx, host.Next(), func() { connected.Store(true) })
		synctest.Wait()
		assert.True(t, connected.Load(), "a connect to another host")

		for range maxDials {
			host = host.Next()
			flood(host)
		}
		cancel()
		synctest.Wait()
		close(kernelGivesUp)
		synctest.Wait()
		assert.EqualValues(t, maxDials, entered.Load(), "connects to many dead hosts")
		assert.Empty(t, l.hosts)
		assert.Empty(t, l.all)
	})
}
