package soft_test

import (
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/soft"
)

// The device serves the peer's Reads even when nobody polls or arms the CQ.
func TestProgressAfterPollingStops(t *testing.T) {
	onTCP(t, func(t *testing.T, mk newProvider) {
		a, b := pair(t, mk(soft.Personality{}), endConfig{})
		for range 3 {
			for range 100 {
				require.Empty(t, b.polled())
			}
			a.post(verbs.SendWR{
				Op: verbs.OpRead, Buf: a.mem, LKey: a.mr.LKey(), RKey: b.mr.RKey(), RemoteAddr: b.mr.Addr(), Flags: verbs.SendSignaled,
			})
			a.expect(0, verbs.StatusOK)
		}
	})
}

// Input that was left in the socket while a message waited must be read without new input or a poll.
func TestProgressAfterAStall(t *testing.T) {
	onTCP(t, func(t *testing.T, mk newProvider) {
		peer, e := rawPair(t, mk(soft.Personality{}), endConfig{rnr: 7, mem: 70 << 10})
		for range 20 {
			require.NoError(t, e.cq.Arm())
			peer.write(frame(kindSend, len(e.mem), string(make([]byte, len(e.mem)))))
			eventually(t, "the message to wait", func() bool { return soft.Waiting(e.qp) })
			e.recv(firstRecv, e.mem)
			eventually(t, "a notification", func() bool { return soft.Notified(e.cq) })
			require.NoError(t, e.cq.Wait())
			e.expect(firstRecv, verbs.StatusOK)
		}
	})
}

// Many links share two CQs, whose owners switch between spinning and parking at random. The
// messages go back and forth, so one that is overlooked stops its link for good.
func TestSharedCQLosesNoWakeUp(t *testing.T) {
	const links, hops = 100, 40
	onAll(t, func(t *testing.T, mk newProvider) {
		p := mk(soft.Personality{})
		a, b := pair(t, p, endConfig{cq: 4 * links, mem: links << 14})
		l := listen(t, p, verbs.ListenOptions{})
		var sides [2][]*end
		join := func(side int, ep verbs.Endpoint) *end {
			host := []*end{a, b}[side]
			e := &end{t: t, ep: ep, mr: host.mr, mem: host.mem[len(sides[side])<<14:][:1<<14]}
			e.qp = must(ep.CreateQP(host.pd, verbs.QPConfig{CQ: host.cq, SendDepth: 4, RecvDepth: 1}))
			t.Cleanup(func() { _, _ = e.qp.Close(), ep.Close() })
			e.recv(firstRecv+uint64(len(sides[side])), e.mem)
			sides[side] = append(sides[side], e)
			return e
		}
		for range links {
			done := join(0, must(p.Resolve(t.Context(), l.Addr().String(), verbs.PathOptions{}))).connect(verbs.ConnParams{})
			ep, _, err := l.Next()
			require.NoError(t, err)
			require.NoError(t, join(1, ep).ep.Accept(verbs.ConnParams{}))
			require.NoError(t, <-done)
		}
		for _, e := range sides[0] {
			e.send(0, nil)
		}

		var wg sync.WaitGroup
		for side, host := range []*end{a, b} {
			wg.Go(func() {
				rng, armed := rand.New(rand.NewPCG(uint64(side), 0)), false
				var got [links]int
				// The first link goes on alone at the end, so that the CQs run dry.
				quota := func(i uint64) int { return hops + int(1-min(i, 1))*links*10 }
				for left := links*hops + links*10; left > 0; {
					wcs := host.polled()
					for _, wc := range wcs {
						if i := wc.ID - firstRecv; wc.ID >= firstRecv {
							e := sides[side][i]
							e.recv(wc.ID, e.mem)
							left--
							if got[i]++; side == 1 || got[i] < quota(i) {
								e.send(0, e.mem[:1<<rng.IntN(15)])
							}
						}
					}
					switch {
					case len(wcs) > 0:
					case armed:
						armed = host.cq.Wait() != nil
					case rng.IntN(6) == 0:
						armed = host.cq.Arm() == nil
					}
				}
			})
		}
		done := make(chan struct{})
		go func() { wg.Wait(); close(done) }()
		select {
		case <-done:
		case <-time.After(testTimeout):
			t.Fatal("a message was overlooked")
		}
	})
}
