//go:build unported

package rpc

func TestUnfetchedRepliesExpire(t *testing.T) {
	r := newRig(t, memDevice)
	r.links.KeepAlive, r.links.PeerTimeout, r.links.ResumeWindow = 10*time.Millisecond, patience, 20*time.Millisecond
	r.listen(Config{ReplyCache: 1000})
	w := r.native(1)
	ask := func() codec.Fault {
		w.send(codec.RDMAHeader{XID: 1}, callBytes(1, procFill), words(50000))
		h, _ := w.recv()
		for h.Proc == codec.ProcControl {
			h, _ = w.recv()
		}
		return h.Fault
	}
	require.Equal(t, codec.FaultRoom, ask())
	p := r.server.snapshot()[0]
	eventually(t, "the reply is dropped", func() bool {
		p.mu.Lock()
		defer p.mu.Unlock()
		return p.slots.all[0].kept == nil
	})
	require.Equal(t, codec.FaultLost, ask())
}

func TestCacheEvictsNothingInVain(t *testing.T) {
	r := newRig(t, memDevice)
	s := r.listen(Config{ReplyCache: 100 << 10})
	w := r.native(1)
	// A small reply, one that is being fetched, and one that has no room even without the first.
	for slot, size := range []uint32{4, 60000, 60000} {
		xid := codec.NextXID(codec.SlotXID(slot))
		w.send(codec.RDMAHeader{XID: xid}, callBytes(xid, procFill), words(size))
		w.recv()
	}
	require.EqualValues(t, 1, s.Stats().Evictions)
	w.send(codec.RDMAHeader{XID: 1}, callBytes(1, procFill), words(4))
	_, body := w.recv()
	require.Equal(t, append(replyBytes(1), opaque(pattern(4))...), body)
}
