package rpc

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/bulk"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/rawconn"
	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/soft"
	"github.com/goxprt/xprt/verbs/verbstest"
)

// startWithPeer returns a client, and the server's Peer for it.
func (r *rig) startWithPeer(cfg Config) (*Client, *Peer) {
	peers := r.notePeers()
	r.listen(cfg)
	return r.dial(cfg), await(r.t, peers)
}

func (r *rig) export(p *Peer, mem []byte, access Access) *Export {
	r.t.Helper()
	e, err := p.Export(mem, access)
	require.NoError(r.t, err)
	r.t.Cleanup(func() { require.NoError(r.t, e.Close()) })
	return e
}

// hasWindows reports whether c's links have memory windows.
func hasWindows(c *Client) bool { return deviceOf(c).Windows }

// deviceOf returns nothing for a client that has no Conn.
func deviceOf(c *Client) verbs.DeviceAttr {
	members := c.current.Load().assoc.conns.snapshot().members
	if len(members) == 0 {
		return verbs.DeviceAttr{}
	}
	return rawconn.Of(members[0].Conn).Link().Domain().Attr
}

// eachTrust runs a test with and without Config.TrustedPeers.
func eachTrust(t *testing.T, all []device, test func(*testing.T, *rig, Config)) {
	for _, trusted := range []bool{false, true} {
		t.Run(fmt.Sprint("trusted: ", trusted), func(t *testing.T) {
			each(t, all, func(t *testing.T, r *rig) { test(t, r, Config{TrustedPeers: trusted}) })
		})
	}
}

// usesKeys reports whether c, which has cfg as its server does, moves data by RDMA Read and Write.
func (r *rig) usesKeys(c *Client, cfg Config) bool {
	return r.name != overTLS && r.name != overTCP && r.name != overConn && (cfg.TrustedPeers || hasWindows(c))
}

// exportDevices has a device for each way in which an export is reached.
func exportDevices() []device {
	if onRDMA() {
		return devices()
	}
	return append(devices(), srqDevice(), tlsDevice(), streamDevice)
}

// settled returns a copy of exported memory. Its Close orders the device's writes before that for the race detector.
func settled(t testing.TB, e *Export, mem []byte) []byte {
	require.NoError(t, e.Close())
	return slices.Clone(mem)
}

func TestAccessesOfEverySize(t *testing.T) {
	const size = 2<<20 + 4099
	all := allDevices()
	if !onRDMA() {
		all = append(all, srqDevice(), tlsDevice(), streamDevice)
	}
	eachTrust(t, all, func(t *testing.T, r *rig, cfg Config) {
		c, peer := r.startWithPeer(cfg)
		exported, own, ctx := r.buffer(size+2), r.buffer(size+3), r.ctx()
		e := r.export(peer, exported[1:][:size], ReadWrite)
		want := make([]byte, size+2)
		for i, n := range []int{size, 0, 1, 64, 4096, 70001} {
			for j, p := range [][]byte{own[3:][:n], make([]byte, n)} {
				off := (size - n) / (j + 1)
				copy(want[1+off:], seeded(uint32(2*i+j), n))
				copy(p, want[1+off:])
				require.NoError(t, c.WriteAt(ctx, e.Handle(), p, int64(off)))
				clear(p)
				require.NoError(t, c.ReadAt(ctx, e.Handle(), p, int64(off)))
				requireSame(t, want[1+off:][:n], p, n)
			}
		}
		requireSame(t, want, settled(t, e, exported))
		require.Equal(t, r.usesKeys(c, cfg), r.server.Stats().Calls == 0, "only a copy takes a call")
		require.EqualValues(t, 24, c.Stats().Accesses)
		require.Zero(t, c.Stats().Reconnects)
	})
}

func TestBatchesOfRanges(t *testing.T) {
	random := rand.New(rand.NewPCG(verbstest.Seed(t), 0))
	eachTrust(t, exportDevices(), func(t *testing.T, r *rig, cfg Config) {
		const exports, size, cell = 5, 200000, 4000
		cfg.MaxPayload = 50000
		c, peer := r.startWithPeer(cfg)
		exported, own := r.buffer(exports*size), r.buffer(exports*size)
		want := make([]byte, exports*size)
		var ranges []Range
		var all []*Export
		for at := 0; at < len(want); at += cell {
			if at%size == 0 {
				all = append(all, r.export(peer, exported[at:][:size], ReadWrite))
			}
			data := seeded(uint32(at), random.IntN(cell+1))
			copy(want[at:], data)
			if random.IntN(2) == 0 {
				data = append(own[at:at], data...)
			}
			ranges = append(ranges, Range{all[at/size].Handle(), int64(at % size), data})
		}
		random.Shuffle(len(ranges), func(i, j int) { ranges[i], ranges[j] = ranges[j], ranges[i] })
		require.NoError(t, c.WriteRanges(r.ctx(), ranges))
		var written [][]byte
		for _, one := range ranges {
			written = append(written, slices.Clone(one.Data))
			clear(one.Data)
		}
		require.NoError(t, c.ReadRanges(r.ctx(), ranges))
		for i, one := range ranges {
			requireSame(t, written[i], one.Data)
		}
		require.NoError(t, c.ReadRanges(r.ctx(), nil))

		require.NoError(t, all[1].Close())
		err := c.ReadRanges(r.ctx(), []Range{{all[0].Handle(), 0, own[:9]}, {all[1].Handle(), 7, own[9:12]}})
		require.ErrorIs(t, err, ErrExportClosed)
		require.ErrorContains(t, err, "range 1, 3 bytes at 7")
		require.NoError(t, c.Close())
		eventually(t, "the exports end with the client", func() bool { return r.server.Stats().Exports == 0 })
		requireSame(t, want, exported)
	})
}

func TestBadAccessesLeaveTheLinkUp(t *testing.T) {
	each(t, exportDevices(), func(t *testing.T, r *rig) {
		peers := r.notePeers()
		c, peer := r.start(), await(t, peers)
		_, stranger := r.dial(Config{}), await(t, peers)
		exported, ctx, p := r.buffer(100), r.ctx(), make([]byte, 10)
		readOnly, used := r.export(peer, exported, ReadOnly), r.export(peer, exported, ReadWrite)
		unused, foreign := r.export(peer, exported, ReadWrite), r.export(stranger, exported, ReadWrite)
		require.NoError(t, c.ReadAt(ctx, used.Handle(), p, 0))
		require.NoError(t, used.Close())
		require.NoError(t, unused.Close())
		forge := func(change func(*codec.Handle)) []byte {
			h := readOnly.shared.Handle
			change(&h)
			return h.Append(nil)
		}

		copy(p, pattern(10))
		for _, bad := range []struct {
			handle []byte
			off    int64
			want   error
		}{
			{used.Handle(), 0, ErrExportClosed},
			{unused.Handle(), 0, ErrExportClosed},
			{foreign.Handle(), 0, ErrBadHandle},
			{nil, 0, ErrBadHandle},
			{append(used.Handle(), 0), 0, ErrBadHandle},
			{forge(func(h *codec.Handle) { h.Writable = true }), 0, ErrBadHandle},
			{forge(func(h *codec.Handle) { h.Writable, h.Size = true, 200 }), 95, ErrBadHandle},
			{forge(func(h *codec.Handle) { h.Writable, h.Serial = true, 99 }), 0, ErrBadHandle},
			{used.Handle(), 91, ErrOutOfRange},
			{used.Handle(), -1, ErrOutOfRange},
			{used.Handle(), math.MaxInt64, ErrOutOfRange},
		} {
			require.ErrorIs(t, c.WriteAt(ctx, bad.handle, p, bad.off), bad.want)
			require.ErrorIs(t, c.ReadAt(ctx, bad.handle, make([]byte, 10), bad.off), bad.want)
		}
		require.ErrorIs(t, c.WriteAt(ctx, readOnly.Handle(), p, 0), ErrReadOnly)
		require.EqualError(t, c.ReadAt(ctx, readOnly.Handle(), p, 91),
			"rpc: read export: 10 bytes at 91: the range is outside the export of 100 bytes")
		require.NoError(t, c.ReadAt(ctx, readOnly.Handle(), p, 90))
		require.Equal(t, make([]byte, 100), exported)
		require.Zero(t, c.Stats().Reconnects)
	})
}

// The server judges a call by itself, whatever the client has checked.
func TestTheServerChecksExtents(t *testing.T) {
	r := newRig(t, memDevice)
	c, peer := r.startWithPeer(Config{})
	h := r.export(peer, r.buffer(100)[:50], ReadOnly).shared.Handle
	try := func(procedure uint32, e codec.Extent, data []byte) (codec.ExportStatus, error) {
		call := Call{Proc: Proc{codec.ExtensionProgram, 1, procedure}, Args: codec.AppendExtents(nil, []codec.Extent{e}), Data: data}
		err := c.Do(r.ctx(), &call)
		result, _ := codec.ParseExportResult(call.Results)
		return result.Status, err
	}
	status, _ := try(codec.ProcReadExport, codec.Extent{Handle: h, Offset: 49, Length: 2}, nil)
	require.Equal(t, codec.ExportOutOfRange, status)
	status, _ = try(codec.ProcWriteExport, codec.Extent{Handle: h, Length: 2}, []byte("ab"))
	require.Equal(t, codec.ExportReadOnly, status)
	for _, procedure := range []uint32{codec.ProcReadExport, codec.ProcWriteExport} {
		_, err := try(procedure, codec.Extent{Handle: h, Length: 2}, []byte("abc"))
		require.ErrorIs(t, err, ErrGarbageArgs)
	}
}

func TestBadExportsAreRefused(t *testing.T) {
	r := newRig(t, memDevice)
	peers := r.notePeers()
	c, peer := r.start(), await(t, peers)
	b, err := NewBuffer(100)
	require.NoError(t, err)
	refusal := func(p *Peer, mem []byte, access Access) error {
		_, err := p.Export(mem, access)
		return err
	}
	require.ErrorContains(t, refusal(peer, b.Bytes(), 0), "use ReadOnly or ReadWrite")
	require.ErrorContains(t, refusal(peer, nil, ReadOnly), "empty")
	require.ErrorContains(t, refusal(peer, make([]byte, 1), ReadOnly), "Register")
	r.rawClient(linuxData())
	require.ErrorIs(t, refusal(await(t, peers), b.Bytes(), ReadOnly), errors.ErrUnsupported)

	e := r.export(peer, b.Bytes(), ReadOnly)
	require.ErrorContains(t, b.Close(), "an export")
	require.NoError(t, c.Close())
	await(t, peer.Context().Done())
	require.ErrorIs(t, refusal(peer, b.Bytes(), ReadOnly), transport.ErrConnLost)
	require.NoError(t, e.Close())
	require.NoError(t, b.Close())
}

func TestHandlesEndWithTheirServer(t *testing.T) {
	each(t, wires(), func(t *testing.T, r *rig) {
		c, peer := r.startWithPeer(Config{})
		b, err := NewBuffer(100)
		require.NoError(t, err)
		handle, p := r.export(peer, b.Bytes(), ReadOnly).Handle(), make([]byte, 10)
		require.NoError(t, c.ReadAt(r.ctx(), handle, p, 0))
		require.NoError(t, r.server.Close())
		require.NoError(t, b.Close(), "the server has closed the export")
		r.listen(Config{})
		require.ErrorIs(t, c.ReadAt(r.ctx(), handle, p, 0), ErrBadHandle)
		if r.name != overTCP && r.name != overConn {
			require.NoError(t, count(r.ctx(), c, 1, 0))
			require.ErrorIs(t, c.ReadAt(r.ctx(), handle, p, 0), ErrBadHandle)
		}
	})
}

func TestAccessesOutliveLinks(t *testing.T) {
	all := allDevices()
	if !onRDMA() {
		all = append(all, srqDevice(), tlsDevice())
	}
	each(t, all, func(t *testing.T, r *rig) {
		const writers, size = 4, 300000
		c, peer := r.startWithPeer(Config{Links: 2, TrustedPeers: true})
		exported, own, ctx := r.buffer(writers*size), r.buffer(writers*size), r.ctx()
		handle := r.export(peer, exported, ReadWrite).Handle()
		r.breakLinksUnder(c, scaled(6, 4), writers, func(writer int, id uint32) {
			want := seeded(id, []int{size, 100, 9000}[id%3])
			p := slices.Clone(want)
			if writer%2 == 0 {
				p = own[writer*size:][:copy(own[writer*size:], want)]
			}
			assert.NoError(t, c.WriteAt(ctx, handle, p, int64(writer*size)))
			clear(p)
			assert.NoError(t, c.ReadAt(ctx, handle, p, int64(writer*size)))
			assert.True(t, bytes.Equal(want, p))
		})
	})
}

// breakLinksUnder has some goroutines take one step after another, and meanwhile breaks c's links so many times.
func (r *rig) breakLinksUnder(c *Client, times, goroutines int, step func(goroutine int, id uint32)) {
	var steps atomic.Uint32
	var stop atomic.Bool
	var running sync.WaitGroup
	defer running.Wait()
	defer stop.Store(true)
	for i := range goroutines {
		running.Go(func() {
			for !stop.Load() {
				step(i, steps.Inc())
			}
		})
	}
	for i := range times {
		goal := steps.Load() + uint32(2*goroutines)
		eventually(r.t, "the work goes on", func() bool { return steps.Load() >= goal })
		[]func(){c.Reconnect, r.server.Reconnect, func() { r.faults.KillLinks() }}[i%3]()
	}
}

func TestUsersMemoryOutlivesItsDevice(t *testing.T) {
	each(t, devices(), func(t *testing.T, r *rig) {
		c, peer := r.startWithPeer(Config{TrustedPeers: true})
		exported, own := r.register(pattern(100000)), r.register(make([]byte, 100000))
		handle := r.export(peer, exported, ReadOnly).Handle()
		require.NoError(t, c.ReadAt(r.ctx(), handle, own, 0))
		clear(own)
		r.faults.RemoveDevice()
		eventually(t, "the link has gone", func() bool { return !c.Stats().Connected })
		read := async(func() error { return c.ReadAt(r.ctx(), handle, own, 0) })
		r.faults.RestoreDevice()
		require.NoError(t, await(t, read))
		requireSame(t, exported, own)
	})
}

// Each export is of the same memory as the one before. Once it is closed the memory is poisoned, and must stay so.
func TestNothingIsWrittenAfterClose(t *testing.T) {
	random := rand.New(rand.NewPCG(verbstest.Seed(t), 0))
	all := exportDevices()
	if !onRDMA() {
		all = append(all, tcpWith(soft.Personalities()[2]), tcpWith(soft.Personalities()[6]))
	}
	eachTrust(t, all, func(t *testing.T, r *rig, cfg Config) {
		const writers, size = 4, 20000
		cfg.Links = 2
		c, peer := r.startWithPeer(cfg)
		exported, ctx := r.buffer(writers*size), r.ctx()
		for round := range scaled(40, 12) {
			e := r.export(peer, exported, ReadWrite)
			wrote := make(chan struct{}, 1)
			var running sync.WaitGroup
			for i := range writers {
				running.Go(func() {
					var err error
					for p := bytes.Repeat([]byte{1}, size); err == nil; {
						err = c.WriteAt(ctx, e.Handle(), p, int64(i*size))
						select {
						case wrote <- struct{}{}:
						default:
						}
					}
					assert.ErrorIs(t, err, ErrExportClosed)
				})
			}
			for range random.IntN(4) {
				await(t, wrote)
			}
			if round%4 == 3 {
				[]func(){c.Reconnect, r.server.Reconnect}[random.IntN(2)]()
			}
			require.NoError(t, e.Close())
			clear(exported)
			next := r.export(peer, exported, ReadWrite) // it may get the same window or key
			assert.NoError(t, c.ReadAt(ctx, next.Handle(), make([]byte, 1), 0))
			running.Wait()
			requireSame(t, make([]byte, len(exported)), settled(t, next, exported))
		}
	})
}

func TestCloseDropsAClientThatKeepsItsKey(t *testing.T) {
	r := newRig(t, tcpDevice)
	c := r.startCabled(Config{})
	exported := r.buffer(1000)
	e := r.export(c.peer, exported, ReadWrite)
	require.NoError(t, c.WriteAt(r.ctx(), e.Handle(), pattern(1000), 0))
	c.cables[0].Silence()
	c.cables[1].Silence()
	late := async(func() error { return c.WriteAt(r.ctx(), e.Handle(), seeded(1, 1000), 0) })
	require.NoError(t, e.Close())
	c.cables[0].Mend()
	c.cables[1].Mend()
	require.ErrorIs(t, await(t, late), ErrExportClosed)
	requireSame(t, pattern(1000), exported)
}

func TestACancelledReadLetsGoOfItsMemory(t *testing.T) {
	for _, inBuffer := range []bool{false, true} {
		t.Run(fmt.Sprint("in a Buffer: ", inBuffer), func(t *testing.T) {
			r := newRig(t, tcpDevice)
			c := r.startCabled(Config{})
			handle, p := r.export(c.peer, r.register(pattern(1000)), ReadOnly).Handle(), make([]byte, 1000)
			if inBuffer {
				r.register(p)
			}
			require.NoError(t, c.ReadAt(r.ctx(), handle, p[:1], 0))
			ctx, cancel := context.WithCancel(r.ctx())
			r.faults.SetHook(func(call verbstest.Call) error {
				if slices.ContainsFunc(call.Sends, func(wr verbs.SendWR) bool { return wr.Op == verbs.OpRead }) {
					cancel()
				}
				return nil
			})
			c.cables[0].Silence()
			c.cables[1].Silence()
			require.ErrorIs(t, c.ReadAt(ctx, handle, p, 0), context.Canceled)
			clear(p)
			c.cables[0].Mend()
			c.cables[1].Mend()
			require.NoError(t, c.ReadAt(r.ctx(), handle, make([]byte, 1000), 0))
			requireSame(t, make([]byte, 1000), p)
			require.ErrorIs(t, c.ReadAt(ctx, handle, p, 0), context.Canceled)
		})
	}
}

func TestAnAccessUsesAllLinks(t *testing.T) {
	r := newRig(t, tcpDevice)
	c := r.startCabled(Config{Links: 2})
	awaitLinks(t, c.Client, 2) // a Conn is among the paths before it has joined
	eventually(t, "each cable has a link", func() bool { return c.path(0).Active == 1 && c.path(1).Active == 1 })
	handle, p := r.export(c.peer, r.register(pattern(4<<20)), ReadOnly).Handle(), r.buffer(4<<20)
	require.NoError(t, c.ReadAt(r.ctx(), handle, p, 0))
	requireSame(t, pattern(4<<20), p)
	require.GreaterOrEqual(t, min(c.path(0).BytesReceived, c.path(1).BytesReceived), uint64(maxSpreadPiece))
}

// Under a small limit on locked memory, keys take half at most. What has no key is copied.
func TestExportsOverTheLockedLimit(t *testing.T) {
	const limit, size = 8 << 20, 1 << 20
	each(t, devicesPinning(t, limit), func(t *testing.T, r *rig) {
		c, peer := r.startWithPeer(Config{TrustedPeers: true})
		exported, got := r.register(pattern(limit+size)), r.buffer(limit+size)
		for at := 0; at < len(exported); at += size {
			require.NoError(t, c.ReadAt(r.ctx(), r.export(peer, exported[at:][:size], ReadOnly).Handle(), got[at:][:size], 0))
		}
		requireSame(t, exported, got)
		require.InDelta(t, 6, r.server.Stats().Calls, 1, "three or four have a key")
		clear(got)
		require.NoError(t, c.ReadAt(r.ctx(), r.export(peer, exported, ReadOnly).Handle(), got, 0))
		requireSame(t, exported, got)

		// Buffers that would fit by themselves do not fit together, or beside those keys.
		require.NoError(t, c.Do(r.ctx(), &Call{Proc: procEcho, Data: r.buffer(5 * size)[:100000]}))
		var ranges []Range
		for handle := r.export(peer, exported[:1], ReadOnly).Handle(); len(ranges) < 9; {
			ranges = append(ranges, Range{handle, 0, r.buffer(size)[:1]})
		}
		require.NoError(t, c.ReadRanges(r.ctx(), ranges))
		require.Zero(t, c.Stats().Reconnects)
	})
}

// A write that is held up on a silent path must not land on top of a later one, which may take the other Conn.
func TestAWriteOnALeftLinkIsFenced(t *testing.T) {
	r := newRig(t, tcpDevice)
	c := r.startCabled(Config{Links: 2})
	eventually(t, "each cable has a link", func() bool { return c.path(0).Active == 1 && c.path(1).Active == 1 })
	exported := r.buffer(4 * maxSpreadPiece)
	e := r.export(c.peer, exported, ReadWrite)
	write := func(seed uint32) { require.NoError(t, c.WriteAt(r.ctx(), e.Handle(), seeded(seed, len(exported)), 0)) }
	eventually(t, "each link has a key", func() bool {
		write(1)
		return min(c.path(0).BytesSent, c.path(1).BytesSent) >= maxSpreadPiece
	})
	var before []*link.Link
	for _, m := range c.peer.assoc.conns.snapshot().members {
		before = append(before, rawconn.Of(m.Conn).Link())
	}

	c.cables[0].Silence()
	eventually(t, "the link is left", func() bool {
		write(2)
		return c.path(0).Active == 0
	})
	write(3)
	c.cables[0].Mend()
	eventually(t, "the server's end of it has gone", func() bool {
		return slices.ContainsFunc(before, func(l *link.Link) bool { return l.Err() != nil })
	})
	requireSame(t, seeded(3, len(exported)), settled(t, e, exported), "a late write has landed")
}

func TestMoreExportsThanKeys(t *testing.T) {
	softwareOnly(t)
	each(t, []device{memDevice}, func(t *testing.T, r *rig) {
		const exports = 2*bulk.MaxKeys + 500
		c, peer := r.startWithPeer(Config{})
		exported, got := r.register(pattern(exports)), make([]byte, exports)
		var ranges []Range
		for i := range exports {
			e, err := peer.Export(exported[i:][:1], ReadOnly)
			require.NoError(t, err)
			ranges = append(ranges, Range{e.Handle(), 0, got[i:][:1]})
		}
		require.NoError(t, c.ReadRanges(r.ctx(), ranges))
		requireSame(t, exported, got)
		require.LessOrEqual(t, r.auditor.Stats().Open.Windows, int64(2*bulk.MaxKeys))
		require.Equal(t, exports, r.server.Stats().Exports)
		require.NoError(t, r.server.Close())
	})
}

func TestASlowRegistrationCostsNoLink(t *testing.T) {
	r := newRig(t, memDevice)
	c, peer := r.startWithPeer(Config{})
	e, own := r.export(peer, r.buffer(100), ReadOnly), r.buffer(100)
	require.NoError(t, c.ReadAt(r.ctx(), r.export(peer, r.buffer(1), ReadOnly).Handle(), own[:1], 0))
	registering := make(chan struct{})
	r.faults.SetHook(func(call verbstest.Call) error {
		if call.Name == "PD.Register" {
			close(registering)
			time.Sleep(bulk.RecallGrace + 100*time.Millisecond)
		}
		return nil
	})
	read := async(func() error { return c.ReadAt(r.ctx(), e.Handle(), own, 0) })
	await(t, registering)
	require.NoError(t, e.Close())
	require.ErrorIs(t, await(t, read), ErrExportClosed)
	require.Zero(t, c.Stats().Reconnects)
}
