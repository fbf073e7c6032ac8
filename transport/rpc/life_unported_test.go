//go:build unported

package rpc

func TestShutdownWithAForeignClient(t *testing.T) {
	r := newRig(t, memDevice)
	g := r.gate(echo)
	s := r.listen(Config{})
	w := r.rawClient(linuxData())
	w.send(codec.RDMAHeader{XID: 1}, callBytes(1, procTest))
	await(t, g.entered)
	stopped := async(func() error { return s.Shutdown(context.Background()) })
	eventually(t, "the server is closing", s.responder.Closing.Load)
	g.open()
	_, body := w.recv()
	require.Equal(t, replyBytes(1), body)
	require.NoError(t, await(t, stopped))
}
