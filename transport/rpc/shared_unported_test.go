//go:build unported

package rpc

// serverLink returns the server's end of a peer's link.
func serverLink(p *peer) *link.Link {
	p.session.Stats() // waits for the attachment, which follows the confirmation under the session's lock
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.inlets[0].wire.(*rpcrdma.ServerChannel).Link()
}

func TestSlowCallsHoldNoSharedReceives(t *testing.T) {
	r := newRig(t, srqDevice())
	r.links.KeepAlive, r.links.PeerTimeout = 20*time.Millisecond, patience // for quick ticks
	g := r.gate(echo)
	r.listen(Config{Credits: 64})
	c := r.dial(Config{Credits: 64})
	var calls []<-chan error
	for range 63 {
		calls = append(calls, start(r.ctx(), c, &Call{Proc: procTest}))
	}
	for range calls {
		await(t, g.entered)
	}
	l := serverLink(r.server.snapshot()[0])
	require.True(t, l.Shared())
	eventually(t, "what was borrowed is back", func() bool { return l.Borrowed() == 0 })
	require.NoError(t, count(r.ctx(), c, 1, 9000))
	g.open()
	for _, done := range calls {
		require.NoError(t, await(t, done))
	}
	require.Zero(t, c.Stats().Reconnects)
}

func testLendingAndRecall(t *testing.T, processors int, lent uint32) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(processors))
	r := newRig(t, memDevice)
	r.links.Sharing = transport.ShareAlways
	r.links.KeepAlive, r.links.PeerTimeout = 20*time.Millisecond, patience // for quick ticks
	r.gate(echo)
	r.listen(Config{})
	w := r.sharingClient(1)
	recv := func() (codec.RDMAHeader, []byte) {
		for {
			if h, body := w.recv(); h.Proc != codec.ProcControl || len(body) > 0 {
				return h, body
			}
			w.send(codec.RDMAHeader{Proc: codec.ProcAck}) // to a keepalive
		}
	}
	l := serverLink(r.server.snapshot()[0])
	notify := func(n codec.Notice) { w.send(codec.RDMAHeader{Proc: codec.ProcControl}, n.Append(nil)) }

	notify(codec.Notice{Kind: codec.NoticeStarved})
	h, _ := recv()
	require.Equal(t, lent, h.Credits)
	h, body := recv()
	require.Equal(t, codec.ProcControl, h.Proc)
	require.Equal(t, codec.Notice{Kind: codec.NoticeRecall}.Append(nil), body)
	notify(codec.Notice{Kind: codec.NoticeReturn, XID: lent})
	h, _ = recv()
	require.Zero(t, h.Credits)
	require.Zero(t, l.Borrowed())

	for slot := range 2 { // one more than it may
		xid := codec.NextXID(codec.SlotXID(slot))
		w.send(codec.RDMAHeader{XID: xid}, callBytes(xid, procTest))
	}
	w.awaitDown()
	require.ErrorContains(t, l.Err(), "no receive")
}

func TestOtherClientsKeepReceivesOfTheirOwn(t *testing.T) {
	r := newRig(t, memDevice)
	r.links.Sharing = transport.ShareAlways
	r.listen(Config{})
	w := r.rawClient(linuxData())
	w.send(codec.RDMAHeader{XID: 1}, callBytes(1, procEcho))
	h, _ := w.recv()
	require.EqualValues(t, defaultCredits, h.Credits)
	for _, p := range r.server.snapshot() {
		require.False(t, serverLink(p).Shared())
	}
}

func TestReceivesAreLentOnRequestAndRecalled(t *testing.T) {
	t.Run("one SRQ", func(t *testing.T) { testLendingAndRecall(t, 8, 3) })
	t.Run("several SRQs, which lend little at first", func(t *testing.T) { testLendingAndRecall(t, 16, 2) })
}
