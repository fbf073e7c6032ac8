//go:build unported

package rpc

func TestCallbackCancelledBetweenItsPartsDoesNotRun(t *testing.T) {
	r := newRig(t, memDevice)
	_, peer := r.startWithCallbacks(Config{})
	ctx, cancel := context.WithCancel(r.ctx())
	defer cancel()
	posting, release := make(chan struct{}), make(chan struct{})
	hold := sync.OnceFunc(func() { close(posting); <-release })
	r.faults.SetHook(func(call verbstest.Call) error {
		if len(call.Sends) > 0 && len(call.Sends[0].Buf) == 16 && word(call.Sends[0].Buf, 3) == uint32(codec.ProcMore) {
			hold()
		}
		return nil
	})
	done := async(func() error { return count(ctx, peer, 1, 400000) })
	await(t, posting)
	cancel()
	d := peer.calls
	eventually(t, "the callback is abandoned", func() bool {
		d.mu.Lock()
		defer d.mu.Unlock()
		return d.slots[0].call.Abandoned()
	})
	close(release)
	require.ErrorIs(t, await(t, done), context.Canceled)
	eventually(t, "its slot is free", func() bool {
		d.mu.Lock()
		defer d.mu.Unlock()
		return len(d.free) == len(d.slots)
	})
	require.Zero(t, r.ran(1))
	require.NoError(t, count(r.ctx(), peer, 2, 9000))
}
