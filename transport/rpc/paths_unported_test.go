//go:build unported

package rpc

// The answer to the commit is held back until the call has left.
func TestACallRidesBehindAResume(t *testing.T) {
	softwareOnly(t)
	for name, interrupt := range map[string]func(*Server){
		"accepted": (*Server).Reconnect,
		"refused":  func(s *Server) { s.snapshot()[0].session.End(net.ErrClosed) }, // so the call is safe to make in the next session
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, memDevice)
			c := r.start()
			committed, called := make(chan struct{}), make(chan struct{})
			noteCommit, noteCall := sync.OnceFunc(func() { close(committed) }), sync.OnceFunc(func() { close(called) })
			defer noteCall()
			r.faults.SetHook(func(call verbstest.Call) error {
				for _, wr := range call.Sends {
					switch {
					case bytes.HasPrefix(wr.Buf, []byte("xprtA")):
						noteCommit()
						<-called
					case bytes.Contains(wr.Buf, seeded(1, 16)):
						noteCall()
					}
				}
				return nil
			})
			interrupt(r.server)
			await(t, committed)
			require.NoError(t, count(r.ctx(), c, 1, 16))
			require.Equal(t, 1, r.ran(1))
		})
	}
}
