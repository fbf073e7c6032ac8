//go:build unported

package rpc

// A key that is freed while its queue pair works could come to open other memory to a write that is on its way.
func TestCloseWaitsUntilALostLinkHasStopped(t *testing.T) {
	each(t, bothKindsOfKey(), func(t *testing.T, r *rig) {
		_, e, _ := r.rawWithKey(r.buffer(100), ReadWrite)
		endSession := func() { r.server.snapshot()[0].session.End(net.ErrClosed) }
		require.NoError(t, r.requireToOutlastTheLink(endSession, e.Close))
	})
}
