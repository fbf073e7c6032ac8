package link

import (
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/verbs/soft"
)

// fit is FitReceives for a peer that holds no more than its first credits.
func (p *peer) fit(want int) (posted int) {
	p.poller.mu.Lock()
	defer p.poller.mu.Unlock()
	return p.FitReceives(want, MinCredits)
}

func TestBusyLinksEvenOutTheirShares(t *testing.T) {
	bubble(t, soft.Personality{MaxSRQWR: 1024}, testConfig(ShareAlways), func(b *fixture) {
		var busy []*peer
		for len(busy) < 5 {
			near, _ := b.connect()
			busy = append(busy, near)
			for range 10 {
				for _, p := range busy {
					p.fit(maxBorrowed)
				}
			}
			for _, p := range busy {
				require.InDelta(b, 256/(float64(len(busy))+0.5), p.Receives()-MinCredits, 2, "of %d links", len(busy))
			}
		}
		for _, p := range busy {
			p.drained()
		}
		require.Zero(b, busy[0].poller.group.receives.Used())
	})
}

// Links that resume take buffers from the pool, and so may fill an SRQ that could have had more of its own.
func TestAnSRQFullOfBorrowedBuffersDoesNotGrow(t *testing.T) {
	bubble(t, soft.Personality{MaxSRQWR: 128}, testConfig(ShareAlways), func(b *fixture) {
		near, _ := b.connect()
		d, g := near.dom, near.poller.group
		for g.pool.Join(1) != nil {
			continue
		}
		d.alloc.Lock()
		defer d.alloc.Unlock()
		require.ErrorIs(b, g.grow(d), errGroupFull)
	})
}

func TestOnlyLinksThatWentWithoutArePolledWhenAPoolGrows(t *testing.T) {
	cfg := testConfig(ShareNever)
	cfg.Shape.LargeSendSize = sharedSize
	bubble(t, soft.Personality{}, cfg, func(b *fixture) {
		waiting, _ := b.connect()
		other, _ := b.connect()
		gone, _ := b.connect()
		pool := waiting.dom.largeSends
		gone.drained()
		synctest.Wait()
		before := [...]int32{waiting.polls.Load(), other.polls.Load(), gone.polls.Load()}

		pool.starved.Store(true)
		pool.await(gone.Link)
		pool.await(waiting.Link)
		synctest.Wait()
		require.False(b, pool.starved.Load(), "the pool did not grow")
		require.Equal(b, before[0]+1, waiting.polls.Load())
		require.Equal(b, before[1], other.polls.Load())
		require.Equal(b, before[2], gone.polls.Load())
	})
}
