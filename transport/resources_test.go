package transport_test

import (
	"errors"
	"io"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs/verbstest"
)

func TestReconnectRegistersNothing(t *testing.T) {
	each(t, everywhere(), func(t *testing.T, r *rig) {
		if r.server.cfg.Sharing == transport.ShareAlways {
			// Up to eight processors have one SRQ, which starts with all that it lends.
			defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(min(runtime.GOMAXPROCS(0), 8)))
		}
		client, server := r.pair()
		r.reconnectsRegisterNothing(client, server)
	})
}

// Where there may be several SRQs, what they lend is registered when a link first wants it, and only then.
func TestReconnectRegistersNothingAmongSeveralSRQs(t *testing.T) {
	if emulated {
		t.Skip("it does not use the device")
	}
	const lendable = 256 * 8 << 10
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(16))
	each(t, []network{onMem.shared(), onTCP.shared()}, func(t *testing.T, r *rig) {
		client, server := r.pair()
		first := r.server.audit.Stats().Made.Bytes
		eventually(t, "the SRQ has all that it lends", func() bool {
			data := noiseBytes(1, 512<<10) // more frames than the link has credits for
			write(t, client, data)
			expect(t, server, data)
			return r.server.audit.Stats().Made.Bytes >= first+lendable
		})
		r.reconnectsRegisterNothing(client, server)
	})
}

func (r *rig) reconnectsRegisterNothing(client, server *transport.Conn) {
	t := r.t
	works(t, client, server)
	lasting := func(h *host) verbstest.Counts {
		made := h.audit.Stats().Made
		made.QPs, made.Endpoints = 0, 0
		return made
	}
	dialer, listener, rounds := lasting(r.client), lasting(r.server), sized(12, 4)
	for n := range rounds {
		r.reconnect(n, client, server)
		works(t, client, server)
		eventually(t, "the old link is gone", func() bool { return r.server.audit.Stats().Open.Endpoints == 1 })
	}
	assert.Equal(t, dialer, lasting(r.client))
	assert.Equal(t, listener, lasting(r.server))
	assert.Greater(t, r.client.audit.Stats().Made.QPs, int64(rounds), "each link has a new queue pair")
}

// raceEnabled reports whether the race detector is on, under which pools drop what they are given.
var raceEnabled bool

func TestSteadyStateAllocatesNothing(t *testing.T) {
	each(t, bothPools(providers()), func(t *testing.T, r *rig) {
		for _, size := range []int{64, 32 << 10} {
			out, in, ctx := noiseBytes(1, size), make([]byte, size), limited(t)
			for name, move := range map[string]func(from, to *transport.Conn) error{
				"bytes": func(from, to *transport.Conn) error {
					_, werr := from.Write(out)
					_, err := io.ReadFull(to, in)
					return errors.Join(werr, err)
				},
				"messages": func(from, to *transport.Conn) error {
					werr := from.SendMessage(ctx, out)
					_, err := to.ReceiveMessage(ctx, in)
					return errors.Join(werr, err)
				},
			} {
				client, server := r.pair()
				var err error
				// The mean is rounded down, which leaves out what timers allocate now and then.
				allocs := testing.AllocsPerRun(sized(300, 60), func() {
					err = errors.Join(err, move(client, server), move(server, client))
				})
				require.NoError(t, err)
				if !raceEnabled {
					assert.Zero(t, allocs, "%s of %d", name, size)
				}
			}
		}
	})
}

func liveHeap() int64 {
	var m runtime.MemStats
	runtime.GC()
	runtime.GC() // empties the pools
	runtime.ReadMemStats(&m)
	return int64(m.HeapAlloc)
}

func TestAnnouncedSizeIsNotAllocated(t *testing.T) {
	r := newRig(t, onMem)
	r.server.cfg.ResumeWindow = time.Millisecond
	r.listen()
	p, commit := r.connected(), firstCommit(1)
	commit.State = codec.StreamState{Window: 4 << 10, MaxMessage: 1 << 30}.Append(nil)
	p.commit(commit)
	c, before := r.accept(), liveHeap()
	header := codec.FragmentHeader(codec.FragmentLast, 64<<20)
	p.send(frame(codec.Frame{Flags: codec.FrameMessages}, append(header[:], "little"...)))
	receiving := start(func() error { return receiveError(limited(t), c) })
	stillBlocked(t, receiving)
	assert.Less(t, liveHeap()-before, int64(1<<20))
	p.close()
	failsWith(t, receiving.wait(t), transport.ErrResumeExpired)
}

func TestAStormMakesNoCQ(t *testing.T) {
	if emulated {
		t.Skip("it does not use the device")
	}
	r := newRig(t, onMem)
	var clients []*transport.Conn
	for range 40 {
		client, _ := r.pair()
		clients = append(clients, client)
	}
	var calls atomic.Int64
	r.client.SetHook(func(c verbstest.Call) error {
		if c.Name == "QP.Close" || c.Name == "Provider.Resolve" {
			time.Sleep(time.Duration(calls.Inc()*5%8) * time.Millisecond)
		}
		return nil
	})
	made := r.client.audit.Stats().Made.CQs
	for storm := range uint64(5) {
		for _, c := range clients {
			c.Reconnect()
		}
		for _, c := range clients {
			eventually(t, "it is back", func() bool { return c.Stats().Reconnects > storm })
		}
	}
	assert.Equal(t, made, r.client.audit.Stats().Made.CQs)
}
