package rpc

import (
	"context"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"

	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/verbstest"
)

// onReads runs hook before each post that has RDMA Reads, with the bytes of all Reads so far. Its error fails the
// post, and with it the link.
func (r *rig) onReads(hook func(total int64) error) (total *atomic.Int64) {
	total = new(atomic.Int64)
	r.faults.SetHook(func(call verbstest.Call) error {
		n := 0
		for _, wr := range call.Sends {
			if wr.Op == verbs.OpRead {
				n += len(wr.Buf)
			}
		}
		if n == 0 {
			return nil
		}
		return hook(total.Add(int64(n)))
	})
	return total
}

// echoLarge makes a call with size bytes of Data each way.
func (r *rig) echoLarge(c *Client, size int) {
	r.t.Helper()
	require.NoError(r.t, count(r.ctx(), c, 2, size))
	require.Equal(r.t, 1, r.ran(2))
}

func TestPayloadsArePulledOnlyWhereKeysAreSafe(t *testing.T) {
	eachTrust(t, append(devices(), tlsDevice()), func(t *testing.T, r *rig, cfg Config) {
		read := r.onReads(func(int64) error { return nil })
		c, _ := r.startWithPeer(cfg)
		r.echoLarge(c, 3<<20+1)
		want := 0
		if r.usesKeys(c, cfg) {
			want = 2 * (3<<20 + 1)
		}
		require.EqualValues(t, want, read.Load())
		require.InDelta(t, 3<<20, c.Stats().BytesSent, 4096)
		require.InDelta(t, 3<<20, c.Stats().BytesReceived, 4096)
	})
}

func TestOneSidesTrustOpensNoMemoryOfTheOther(t *testing.T) {
	for _, side := range []string{"client", "server"} {
		each(t, keyDevices(), func(t *testing.T, r *rig) {
			read, cfg := r.onReads(func(int64) error { return nil }), map[string]Config{side: {TrustedPeers: true}}
			r.listen(cfg["server"])
			c := r.dial(cfg["client"])
			r.echoLarge(c, 1<<20)
			require.Equal(t, hasWindows(c), read.Load() > 0)
		})
	}
}

func TestAPullGoesOnWhereItsLinkWasLost(t *testing.T) {
	size := int64(scaled(24, 12) << 20)
	each(t, devices(), func(t *testing.T, r *rig) {
		var breaks atomic.Int64
		read := r.onReads(func(total int64) error {
			if n := breaks.Load(); n < 2 && total > size*(3+4*n)/4 && breaks.CompareAndSwap(n, n+1) { // late in each direction
				return verbstest.ErrInjected
			}
			return nil
		})
		c, _ := r.startWithPeer(Config{TrustedPeers: true})
		r.echoLarge(c, int(size))
		require.EqualValues(t, 2, c.Stats().Reconnects)
		require.LessOrEqual(t, read.Load(), 2*size+4<<20, "each loss repeats two segments at most")
	})
}

func TestWhatNoLinkCanReadGoesAsFrames(t *testing.T) {
	each(t, devices(), func(t *testing.T, r *rig) {
		r.onReads(func(total int64) error {
			if total > 2<<20 {
				return verbstest.ErrInjected
			}
			return nil
		})
		c, peer := r.startWithPeer(Config{TrustedPeers: true, Links: 2})
		r.echoLarge(c, 4<<20+3)

		exported := r.buffer(1000)
		e := r.export(peer, exported, ReadWrite)
		require.NoError(t, c.WriteAt(r.ctx(), e.Handle(), pattern(1000), 0))
		requireSame(t, pattern(1000), settled(t, e, exported))
	})
}

// cancelAfterReads returns a context that ends once Reads for n bytes have been posted.
func (r *rig) cancelAfterReads(n int64) context.Context {
	ctx, cancel := context.WithCancel(r.ctx())
	r.onReads(func(total int64) error {
		if total >= n {
			cancel()
		}
		return nil
	})
	return ctx
}

func TestACallThatIsGivenUpDuringAPullLetsGoOfItsMemory(t *testing.T) {
	const size = 4 << 20
	for name, at := range map[string]int64{"arguments": size / 2, "results": size + size/2} {
		t.Run(name, func(t *testing.T) {
			each(t, devices(), func(t *testing.T, r *rig) {
				ctx := r.cancelAfterReads(at)
				r.mux.Handle(procTest, func(_ context.Context, req *Request, reply *Reply) error {
					data, _, _ := Opaque(req.Args)
					if slices.Contains(data, 0) {
						t.Error("the handler got what the caller wrote after it had given up")
					}
					return reply.WriteData(data)
				})
				c, _ := r.startWithPeer(Config{TrustedPeers: true})
				call := Call{Proc: procTest, Data: append(r.buffer(size)[:0], slices.Repeat([]byte{1}, size)...), Into: r.buffer(size)}
				require.ErrorIs(t, c.Do(ctx, &call), context.Canceled)
				clear(call.Data)
				clear(call.Into)

				r.echoLarge(c, 1<<20)
				eventually(t, "the credit is free", func() bool { return c.Stats().InFlight == 0 })
				require.NoError(t, c.Close())
				requireSame(t, make([]byte, size), call.Into)
			})
		})
	}
}

func TestLargeMessagesArePulled(t *testing.T) {
	const size = 3<<20 + 1
	for name, fails := range map[string]func(total, failed int64) bool{
		"whole":            func(int64, int64) bool { return false },
		"through a loss":   func(total, failed int64) bool { return total > size/2 && failed == 0 },
		"and then granted": func(total, _ int64) bool { return total > 2<<20 },
	} {
		t.Run(name, func(t *testing.T) {
			each(t, devices(), func(t *testing.T, r *rig) {
				var failed atomic.Int64
				read := r.onReads(func(total int64) error {
					if !fails(total, failed.Load()) {
						return nil
					}
					failed.Inc()
					return verbstest.ErrInjected
				})
				r.mux.HandleStream(procChat, chat)
				c, _ := r.startWithPeer(Config{TrustedPeers: true})
				s := r.open(c, procChat)
				requireEcho(t, s, pattern(size))
				requireEcho(t, s, pattern(5))
				if name == "whole" {
					require.EqualValues(t, 2*size, read.Load())
				} else {
					require.NotZero(t, c.Stats().Reconnects)
				}
			})
		})
	}
}

func TestAStreamThatIsGivenUpDuringAPullLetsGoOfItsMemory(t *testing.T) {
	const size = 4 << 20
	for name, at := range map[string]int64{"sent": size / 2, "received": size + size/2} {
		t.Run(name, func(t *testing.T) {
			each(t, devices(), func(t *testing.T, r *rig) {
				ctx := r.cancelAfterReads(at)
				r.mux.HandleStream(procStream, func(_ context.Context, _ *Request, s *Stream) error {
					return eachMessage(s, func(msg []byte) error {
						if slices.Contains(msg, 0) {
							t.Error("the handler got what the caller wrote after it had given up")
						}
						return s.Send(msg)
					})
				})
				c, _ := r.startWithPeer(Config{TrustedPeers: true})
				s, err := c.Open(ctx, &Call{Proc: procStream})
				require.NoError(t, err)
				msg := slices.Repeat([]byte{1}, size)
				_ = s.Send(msg) // it may have been pulled whole
				clear(msg)
				require.ErrorIs(t, recvError(s), context.Canceled)
				r.echoLarge(c, 1<<20)
			})
		})
	}
}
