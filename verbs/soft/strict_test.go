package soft_test

import (
	"bytes"
	"math/rand/v2"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/soft"
)

func TestEntriesAreFreedOnlyByPolling(t *testing.T) {
	onAll(t, func(t *testing.T, mk newProvider) {
		for _, s := range []endConfig{{}, {srq: 8}} {
			a, b := pair(t, mk(soft.Personality{}), s)
			for range 8 {
				b.recv(firstRecv, b.mem)
			}
			for range 7 {
				a.post(verbs.SendWR{})
			}
			require.NoError(t, b.cq.Arm())
			a.send(8, nil)
			require.NoError(t, b.cq.Wait())
			require.ErrorIs(t, a.trySend(9, nil), verbs.ErrQueueFull)
			require.ErrorIs(t, b.tryRecv(firstRecv, b.mem), verbs.ErrQueueFull)

			b.expect(firstRecv, verbs.StatusOK)
			b.recv(firstRecv, b.mem)
			require.ErrorIs(t, b.tryRecv(firstRecv, b.mem), verbs.ErrQueueFull)

			a.expect(8, verbs.StatusOK)
			for range 8 {
				a.post(verbs.SendWR{Op: verbs.OpWrite})
			}
			require.Empty(t, a.polled())
			require.ErrorIs(t, a.trySend(9, nil), verbs.ErrQueueFull, "unsignalled sends keep their entries")
		}
	})
}

func TestAcceptorMayNotSendFirst(t *testing.T) {
	onAll(t, func(t *testing.T, mk newProvider) {
		a, b := pair(t, mk(soft.Personality{}), endConfig{})
		a.recv(firstRecv, a.mem)
		b.send(1, nil)
		b.expect(1, verbs.StatusOther)
		b.await(verbs.EventQPError)
	})
}

func TestOverrunFailsEveryQP(t *testing.T) {
	onAll(t, func(t *testing.T, mk newProvider) {
		p := mk(soft.Personality{})
		a, _ := pair(t, p, endConfig{cq: 3})
		ep := must(p.Resolve(t.Context(), loopback, verbs.PathOptions{}))
		defer ep.Close()
		other := must(ep.CreateQP(a.pd, verbs.QPConfig{CQ: a.cq, SendDepth: 1, RecvDepth: 4}))
		defer other.Close()
		require.NoError(t, other.SetError())
		for range 4 {
			require.False(t, a.events[verbs.EventQPError].Load())
			must(other.PostRecv([]verbs.RecvWR{{Buf: a.mem}}))
		}
		require.True(t, a.events[verbs.EventQPError].Load())
		_, err := a.cq.Poll(make([]verbs.WC, 1))
		require.ErrorIs(t, err, verbs.ErrOverrun)
		require.ErrorIs(t, a.cq.Wait(), verbs.ErrOverrun)
	})
}

func TestCloseOutOfOrder(t *testing.T) {
	a, _ := pair(t, soft.NewMem(soft.Personality{}), endConfig{srq: 1})
	w := must(a.pd.(verbs.WindowAllocator).AllocWindow())
	a.post(verbs.SendWR{Op: verbs.OpBind, Buf: a.mem, RKey: w.RKey(), Bind: &verbs.Bind{Window: w, Region: a.mr}})
	for _, err := range []error{a.ep.Close(), a.srq.Close(), a.cq.Close(), a.mr.Close(), a.pd.Close()} {
		require.ErrorIs(t, err, syscall.EBUSY)
	}
	require.NoError(t, w.Close())
}

func TestKeysAreNotInterchangeable(t *testing.T) {
	onAll(t, func(t *testing.T, mk newProvider) {
		p := mk(soft.Personality{})
		for name, key := range map[string]func(a, b *end) uint32{
			"remote key":     func(a, _ *end) uint32 { return a.mr.RKey() },
			"other domain's": func(a, b *end) uint32 { return closeLater(t, must(b.pd.Register(a.mem, 0))).LKey() },
			"closed": func(a, _ *end) uint32 {
				mr := must(a.pd.Register(a.mem, 0))
				require.NoError(t, mr.Close())
				closeLater(t, must(a.pd.Register(a.mem, 0)))
				return mr.LKey()
			},
		} {
			a, b := pair(t, p, endConfig{})
			a.post(verbs.SendWR{Buf: a.mem, LKey: key(a, b)})
			require.Equal(t, verbs.StatusLocalProtection, a.next().Status, name)
		}
	})
}

func closeLater(t *testing.T, mr verbs.MR) verbs.MR {
	t.Cleanup(func() { _ = mr.Close() })
	return mr
}

func TestKeysAreRecycled(t *testing.T) {
	a, _ := pair(t, soft.NewMem(soft.Personality{}), endConfig{})
	seen := map[uint32]bool{}
	for range 10000 {
		mr := must(a.pd.Register(a.mem, 0))
		require.False(t, seen[mr.RKey()])
		require.Less(t, mr.RKey()>>8, uint32(2000), "the table does not grow")
		seen[mr.RKey()] = true
		require.NoError(t, mr.Close())
	}
}

func TestRNRRetriesRunOut(t *testing.T) {
	onAll(t, func(t *testing.T, mk newProvider) {
		a, b := pair(t, mk(soft.Personality{}), endConfig{rnr: 1})
		// Over TCP the Send completes once written, so the Read behind it gets the error.
		a.post(verbs.SendWR{}, verbs.SendWR{
			Op: verbs.OpRead, Buf: a.mem, LKey: a.mr.LKey(), RKey: b.mr.RKey(), RemoteAddr: b.mr.Addr(),
		})
		a.expect(0, verbs.StatusRNRExceeded)
	})
}

func TestWaitingMessagesKeepTheirBytes(t *testing.T) {
	onAll(t, func(t *testing.T, mk newProvider) {
		for _, s := range []endConfig{{rnr: 7}, {rnr: 7, srq: 1}} {
			a, b := pair(t, mk(soft.Personality{}), s)
			buf := []byte{0}
			for buf[0] = 0; buf[0] < 5; buf[0]++ {
				a.post(verbs.SendWR{Buf: buf, Flags: verbs.SendInline})
			}
			for i := range byte(5) {
				eventually(t, "a message to wait", func() bool { return soft.Waiting(b.qp) })
				b.recv(firstRecv, b.mem)
				b.expect(firstRecv, verbs.StatusOK)
				require.Equal(t, i, b.mem[0])
			}
		}
	})
}

func TestWaitingMessageEndsWithItsSender(t *testing.T) {
	onAll(t, func(t *testing.T, mk newProvider) {
		a, b := pair(t, mk(soft.Personality{}), endConfig{rnr: 7})
		a.send(1, nil)
		eventually(t, "the message to wait", func() bool { return soft.Waiting(b.qp) })
		a.close()
		b.await(verbs.EventDisconnected)
	})
}

// Both sides run a random mix at once, in sizes that fill the sockets and split the frames.
func TestMixedTraffic(t *testing.T) {
	const depth, block, rounds = 16, 1 << 20, 8
	onAll(t, func(t *testing.T, mk newProvider) {
		a, b := pair(t, mk(soft.Personality{}), endConfig{depth: 2 * depth, mem: (1 + 3*depth) * block, rnr: 7})
		b.recv(firstRecv, b.mem)
		a.send(0, nil)
		a.next()
		b.next()
		// The first block is the source; then come the targets of receives, Reads and the peer's
		// Writes.
		at := func(area, i int) int { return (1 + area*depth + i) * block }
		_, _ = rand.NewChaCha8([32]byte{}).Read(a.mem[:block])
		copy(b.mem, a.mem[:block])
		source := bytes.Clone(a.mem[:block])

		rng := rand.New(rand.NewPCG(1, 2))
		for range rounds {
			type outcome struct{ got, want []byte }
			var outcomes []outcome
			var wg sync.WaitGroup
			var posts [2][]verbs.SendWR
			var recvs [2]int
			for side, e := range []*end{a, b} {
				peer := []*end{b, a}[side]
				for i := range depth {
					n := 1 + rng.IntN([]int{64, 1024, 20 << 10, block / 2}[rng.IntN(4)])
					from := rng.IntN(block - n)
					wr := verbs.SendWR{
						Op: verbs.Opcode(rng.IntN(3)), Buf: e.mem[from:][:n], LKey: e.mr.LKey(), RKey: peer.mr.RKey(), Flags: verbs.SendSignaled,
					}
					if i == depth-1 {
						wr.Op = verbs.OpSend // its arrival proves that the Writes have landed
					}
					var got []byte
					switch wr.Op {
					case verbs.OpSend:
						got = peer.mem[at(0, i):][:n]
						peer.recv(firstRecv, got)
						recvs[1-side]++
					case verbs.OpRead:
						got = e.mem[at(1, i):][:n]
						wr.Buf, wr.RemoteAddr = got, peer.mr.Addr()+uint64(from)
					default:
						got, wr.RemoteAddr = peer.mem[at(2, i):][:n], peer.mr.Addr()+uint64(at(2, i))
					}
					posts[side], outcomes = append(posts[side], wr), append(outcomes, outcome{got, source[from:][:n]})
				}
			}
			wg.Go(func() { a.post(posts[0]...) })
			b.post(posts[1]...)
			wg.Wait()
			for side, e := range []*end{a, b} {
				for range depth + recvs[side] {
					require.Equal(t, verbs.StatusOK, e.next().Status)
				}
			}
			for i, o := range outcomes {
				require.True(t, bytes.Equal(o.want, o.got), "request %d", i)
			}
		}
	})
}

// The ring grows under a poller that is reading it.
func TestCQKeepsOrderWhileGrowing(t *testing.T) {
	const n = 1 << 14
	a, _ := pair(t, soft.NewMem(soft.Personality{}), endConfig{depth: n, cq: n})
	var wg sync.WaitGroup
	defer wg.Wait()
	wg.Go(func() {
		for id := range uint64(n) {
			a.post(verbs.SendWR{ID: id, Op: verbs.OpWrite, Flags: verbs.SendSignaled})
		}
	})
	for id := range uint64(n) {
		a.expect(id, verbs.StatusOK)
	}
}

// Whatever moment the teardown hits, each request completes once.
func TestTeardownUnderTraffic(t *testing.T) {
	onAll(t, func(t *testing.T, mk newProvider) {
		p := mk(soft.Personality{})
		for round := range 40 {
			a, b := pair(t, p, endConfig{depth: 64, mem: 1 << 17, rnr: 7})
			var wg sync.WaitGroup
			wg.Go(func() {
				for id := range uint64(60) {
					a.post(verbs.SendWR{
						ID: id, Op: verbs.Opcode(id % 3), Buf: a.mem[:1<<(id%17)], LKey: a.mr.LKey(),
						RKey: b.mr.RKey(), RemoteAddr: b.mr.Addr(), Flags: verbs.SendSignaled,
					})
				}
			})
			for i := range round % 20 {
				b.recv(firstRecv+uint64(i), b.mem[1<<16:])
			}
			wg.Go(func() { _ = []func() error{a.qp.SetError, a.ep.Disconnect, b.ep.Disconnect}[round%3]() })
			require.NoError(t, b.qp.SetError())
			for i := range round % 20 {
				require.Equal(t, firstRecv+uint64(i), b.next().ID)
			}
			b.close()
			for id := range uint64(60) {
				require.Equal(t, id, a.next().ID)
			}
			wg.Wait()
			require.Empty(t, a.polled())
			a.close()
		}
	})
}

// A message larger than one system call carries is sent and placed in several.
func TestHugeMessage(t *testing.T) {
	onAll(t, func(t *testing.T, mk newProvider) {
		a, b := pair(t, mk(soft.Personality{}), endConfig{mem: 5<<20 + 3})
		_, _ = rand.NewChaCha8([32]byte{}).Read(a.mem)
		b.recv(firstRecv, b.mem)
		a.send(1, a.mem)
		require.EqualValues(t, len(a.mem), b.expect(firstRecv, verbs.StatusOK).Len)
		require.True(t, bytes.Equal(a.mem, b.mem))
	})
}
