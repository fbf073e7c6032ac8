package link

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/verbs/soft"
)

func TestBusyLinksEvenOutTheirShares(t *testing.T) {
	bubble(t, soft.Personality{}, testConfig(ShareAlways), func(b *fixture) {
		var busy []*peer
		for len(busy) < 5 {
			near, _ := b.connect()
			busy = append(busy, near)
			for range 40 {
				for _, p := range busy {
					p.Repay(p.Excess())
					p.Borrow()
				}
			}
			for _, p := range busy {
				require.GreaterOrEqual(b, p.Receives(), min(128, 256/(len(busy)+1)), "of %d links", len(busy))
			}
		}
		for _, p := range busy {
			p.drained()
		}
		require.Zero(b, busy[0].poller.group.heavy.Load())
	})
}
