package link

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"

	"github.com/goxprt/xprt/verbs/soft"
)

// A hoarder borrows every message that it can, and releases none by itself.
type hoarder struct {
	*peer
	loans []*Loan
	kept  [][]byte
	asked atomic.Bool
}

func (h *hoarder) Receive(msg []byte) {
	if loan := h.LendReceived(); loan != nil {
		h.loans, h.kept = append(h.loans, loan), append(h.kept, msg)
	}
	h.FitReceives(48, h.Receives())
	h.peer.Receive(msg)
}

func (h *hoarder) GiveBack() { h.asked.Store(true) }

func TestLentReceives(t *testing.T) {
	for name, sharing := range sharings {
		t.Run(name, func(t *testing.T) {
			bubble(t, soft.Personality{}, testConfig(sharing), func(b *fixture) {
				near, far := b.connect()
				synctest.Wait()
				h := &hoarder{peer: near}
				near.handler = h
				near.LendTo(h)
				near.fit(2 * MinCredits)
				far.tell(near, "first")
				for range 200 {
					far.tell(near, "later")
				}
				synctest.Wait()
				require.Len(b, h.loans, near.Receives()-receiveReserve)
				require.Equal(b, receiveReserve, near.fit(48))

				for _, loan := range h.loans[1:] {
					loan.Release()
				}
				near.Fail(errTest)
				b.until("the call for the loans", h.asked.Load)
				time.Sleep(time.Second)
				require.False(b, isClosed(near.Done()), "buffers were recycled while one was lent")
				require.Equal(b, "first", string(h.kept[0]))
				h.loans[0].Release()
				near.drained()
			})
		})
	}
}

func TestLentSendsLeaveAReserve(t *testing.T) {
	cfg := testConfig(ShareNever)
	cfg.Shape.LargeSendSize = sharedSize
	bubble(t, soft.Personality{}, cfg, func(b *fixture) {
		near, far := b.connect()
		near.dom.alloc.Lock() // so that the pool cannot grow
		var loans []*Loan
		for loan := near.LendSend(); loan != nil; loan = near.LendSend() {
			loans = append(loans, loan)
		}
		require.NotEmpty(b, loans)
		near.tell(far, string(make([]byte, sharedSize)))
		require.Len(b, far.received()[1], sharedSize)
		near.dom.alloc.Unlock()

		near.Fail(errTest)
		time.Sleep(time.Second)
		require.Nil(b, near.LendSend())
		require.False(b, isClosed(near.Done()), "the domain was let go while its buffers were lent")
		for _, loan := range loans {
			loan.Release()
		}
		near.drained()
	})
}
