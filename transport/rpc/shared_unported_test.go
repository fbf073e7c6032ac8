//go:build unported

package rpc

// serverLink returns the server's end of a peer's link.
func serverLink(p *peer) *link.Link {
	p.session.Stats() // waits for the attachment, which follows the confirmation under the session's lock
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.inlets[0].wire.(*rpcrdma.ServerChannel).Link()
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
