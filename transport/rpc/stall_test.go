package rpc

import (
	"context"
	"crypto/tls"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/internal/resume"
	"github.com/goxprt/xprt/internal/wire"
	"github.com/goxprt/xprt/transport"
)

// wholeQuota is both MaxMemory and the size of a payload, so that one call makes all others wait.
const wholeQuota = 1 << 20

// plainClient returns a client that speaks plain ONC RPC.
func (l lab) plainClient() tcpPeer {
	conn, err := transport.Dial(l.ctx(), l.addr, &l.links)
	require.NoError(l.t, err)
	l.t.Cleanup(func() { _ = conn.Abort() })
	if l.tls == nil {
		return tcpPeer{l.t, conn}
	}
	cfg := l.tls.Clone()
	cfg.ServerName = resume.Host(l.addr, nil)
	return tcpPeer{l.t, tls.Client(conn, cfg)}
}

func TestStalledPeerIsDroppedOnlyWhenOthersWait(t *testing.T) {
	for name, stall := range map[string]func(lab){
		"reader": func(l lab) {
			c, conn := l.dialValved()
			conn.in.shutAfter(wholeQuota / 4)
			start(l.t.Context(), c, &Call{Proc: procFill, Args: words(wholeQuota)})
			settle()
			start(l.t.Context(), c, &Call{Proc: procEcho, Args: pattern(wholeQuota)}) // that its own call waits is no reason
		},
		"uploader": func(l lab) {
			c, conn := l.dialValved()
			conn.out.shutAfter(wholeQuota / 4)
			start(l.t.Context(), c, &Call{Proc: procEcho, Args: pattern(wholeQuota)})
		},
		"plain reader": func(l lab) { l.plainClient().send(append(callBytes(1, procFill), words(wholeQuota)...)) },
		"plain uploader": func(l lab) {
			_, err := l.plainClient().Write(slices.Concat(words(1<<31|wholeQuota), callBytes(1, procEcho), pattern(20000)))
			require.NoError(l.t, err)
		},
	} {
		t.Run(name, func(t *testing.T) {
			inLabs(t, func(t *testing.T, l lab) {
				peers := l.notePeers()
				l.listen(Config{MaxMemory: wholeQuota})
				other := l.dial(Config{})
				await(t, peers)
				stall(l)
				stalled := await(t, peers)
				time.Sleep(2 * (labPeerTimeout + labResumeWindow))
				require.NoError(t, count(l.ctx(), other, 1, 0))
				require.NoError(t, context.Cause(stalled.Context()))
				require.GreaterOrEqual(t, l.server.Stats().MemoryBytes, int64(wholeQuota))

				require.NoError(t, count(l.ctx(), other, 2, wholeQuota))
				await(t, stalled.Context().Done())
				require.ErrorIs(t, context.Cause(stalled.Context()), wire.ErrStalled)
			})
		})
	}
}

func TestAbsentPeerKeepsItsMemoryForTheResumeWindow(t *testing.T) {
	for name, returns := range map[string]bool{"returns": true, "stays away": false} {
		t.Run(name, func(t *testing.T) {
			inLabs(t, func(t *testing.T, l lab) {
				g := l.gate(echo)
				l.listen(Config{MaxMemory: wholeQuota})
				absent, other := l.dial(Config{}), l.dial(Config{})
				owed := start(t.Context(), absent, &Call{Proc: procTest, Args: pattern(wholeQuota)})
				await(t, g.entered)
				cutOff(l.rig, absent)
				g.open()
				waiting := async(func() error { return count(t.Context(), other, 1, wholeQuota) })
				time.Sleep(labResumeWindow * 3 / 4)
				require.Empty(t, waiting)
				if returns {
					l.faults.Restore()
					require.NoError(t, await(t, owed))
				} else {
					require.ErrorIs(t, await(t, owed), ErrOutcomeUnknown)
				}
				require.NoError(t, await(t, waiting))
			})
		})
	}
}

// crowd has a new client ask for all the memory, so that some of its calls wait until procTest's gate opens.
func (l lab) crowd(memory int) (done []<-chan error) {
	c, args := l.dial(Config{}), make([]byte, memory/8)
	for range 8 {
		done = append(done, start(l.t.Context(), c, &Call{Proc: procTest, Args: args}))
	}
	settle()
	require.Positive(l.t, l.server.Stats().Waiting)
	return done
}

func ignore(context.Context, *Request, *Reply) error { return nil }

// It always has some reply on its way, though none for long.
func TestBusyReaderOfModestRepliesIsNotStalled(t *testing.T) {
	inLabs(t, func(t *testing.T, l lab) {
		const size, calls = 16 << 10, 16
		g := l.gate(ignore)
		l.mux.Handle(procStream, func(_ context.Context, _ *Request, reply *Reply) error {
			_, err := reply.Write(make([]byte, size))
			return err
		})
		l.listen(Config{MaxMemory: 8 << 20})
		all := l.crowd(8 << 20)
		c, conn := l.dialValved()
		conn.in.slow(2 * size * calls)
		for range calls {
			all = append(all, async(func() (err error) {
				for i := 0; i < 10 && err == nil; i++ {
					err = c.Do(t.Context(), &Call{Proc: procStream})
				}
				return err
			}))
		}
		time.Sleep(4 * labPeerTimeout)
		g.open()
		for _, done := range all {
			require.NoError(t, await(t, done))
		}
	})
}

func TestAllowanceGrowsAndIsRecalled(t *testing.T) {
	inLabs(t, func(t *testing.T, l lab) {
		const burst, size = 4, 60000
		g, entered := l.gate(ignore), make(chan chan struct{}, burst)
		l.mux.Handle(procStream, func(context.Context, *Request, *Reply) error {
			leave := make(chan struct{})
			entered <- leave
			<-leave
			return nil
		})
		server := l.listen(Config{MaxMemory: 32 << 20})
		c, conn := l.dialValved()
		first := server.Stats().MemoryBytes
		require.EqualValues(t, 128<<10, first)
		// unasked makes a burst of calls, and returns how many have come without a word from the server.
		unasked := func() int {
			conn.in.shutAfter(0)
			var all []<-chan error
			for range burst {
				all = append(all, start(t.Context(), c, &Call{Proc: procStream, Args: pattern(size)}))
			}
			settle()
			n := len(entered)
			conn.in.open()
			for range burst {
				close(await(t, entered))
			}
			for _, done := range all {
				require.NoError(t, await(t, done))
			}
			settle()
			return n
		}
		require.Equal(t, 2, unasked())
		require.Equal(t, burst, unasked())
		grown := server.Stats().MemoryBytes
		require.Greater(t, grown, int64(burst*size))
		time.Sleep(5 * time.Second)
		require.Equal(t, grown, server.Stats().MemoryBytes, "it stays while there is room")

		all := l.crowd(32 << 20)
		time.Sleep(5 * time.Second)
		g.open()
		for _, done := range all {
			require.NoError(t, await(t, done))
		}
		settle()
		require.Equal(t, 2*first, server.Stats().MemoryBytes)
		require.Equal(t, 2, unasked())
	})
}
