//go:build unported

package rpc

// A write that is held up on a silent path must not land on top of a later one. With two links nothing
// but the fence tells the server to leave the old one, and a handler has the only credit.
func TestAWriteOnALeftLinkIsFenced(t *testing.T) {
	r := newRig(t, tcpDevice)
	g := r.gate(echo)
	c := r.startCabled(Config{Links: 2, Credits: 1})
	eventually(t, "each cable has a link", func() bool { return c.path(0).Active == 1 && c.path(1).Active == 1 })
	exported := r.buffer(4 * maxSpreadPiece)
	e := r.export(c.peer, exported, ReadWrite)
	write := func(seed uint32) { require.NoError(t, c.WriteAt(r.ctx(), e.Handle(), seeded(seed, len(exported)), 0)) }
	eventually(t, "each link has a key", func() bool {
		write(1)
		return min(c.path(0).BytesSent, c.path(1).BytesSent) >= maxSpreadPiece
	})
	sent := c.path(0).BytesSent
	blocked := start(r.ctx(), c.Client, &Call{Proc: procTest, Args: make([]byte, 2000)})
	await(t, g.entered)
	idle := 0 // the cable without that call
	if c.path(0).BytesSent >= sent+2000 {
		idle = 1
	}
	before := linksOf(c.peer.calls)

	c.cables[idle].Silence()
	eventually(t, "the link is left", func() bool {
		write(2)
		return c.path(idle).Active == 0
	})
	write(3)
	c.cables[idle].Mend()
	eventually(t, "the server's end of it has gone", func() bool {
		return slices.ContainsFunc(before, func(l *link.Link) bool { return l.Err() != nil })
	})
	requireSame(t, seeded(3, len(exported)), settled(t, e, exported), "a late write has landed")
	g.open()
	require.NoError(t, await(t, blocked))
}

func TestMoreExportsThanKeys(t *testing.T) {
	softwareOnly(t)
	each(t, []device{memDevice}, func(t *testing.T, r *rig) {
		const exports = 2*rpcrdma.MaxKeys + 500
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
		require.LessOrEqual(t, r.auditor.Stats().Open.Windows, int64(2*rpcrdma.MaxKeys))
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
			time.Sleep(rpcrdma.RecallGrace + 100*time.Millisecond)
		}
		return nil
	})
	read := async(func() error { return c.ReadAt(r.ctx(), e.Handle(), own, 0) })
	await(t, registering)
	require.NoError(t, e.Close())
	require.ErrorIs(t, await(t, read), ErrExportClosed)
	require.Zero(t, c.Stats().Reconnects)
}
