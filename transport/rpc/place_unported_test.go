//go:build unported

package rpc

func TestUsersMemoryIsRegisteredOnce(t *testing.T) {
	each(t, devices()[:1], func(t *testing.T, r *rig) {
		const size = 100000
		cache, own := r.register(make([]byte, 4*size)), r.register(pattern(4*size))
		r.mux.Place(procTest, func(_ context.Context, req *Request, _ int) (Placement, error) {
			return Placement{Into: cache[word(req.Args, 0):]}, nil
		})
		r.mux.Handle(procTest, func(_ context.Context, req *Request, reply *Reply) error { return reply.Lend(req.Data, nil) })
		c, peer := r.startWithPeer(Config{})
		if !hasWindows(c) {
			t.Skip("the device lacks memory windows")
		}
		var warm int64
		for i := range uint32(10) {
			call := Call{Proc: procTest, Args: words(i * 1001), Data: own[i*77:][:size], Into: own[2*size+i:][:size]}
			require.NoError(t, c.Do(r.ctx(), &call))
			e := r.export(peer, cache[i*1001:][:size], ReadWrite)
			require.NoError(t, c.ReadAt(r.ctx(), e.Handle(), own[3*size+i:][:size-i], 0))
			requireSame(t, call.Data[:size-i], own[3*size+i:][:size-i])
			require.NoError(t, c.WriteAt(r.ctx(), e.Handle(), own[:size], 0))
			require.NoError(t, e.Close())
			if i == 0 {
				warm = r.auditor.Stats().Made.MRs
			}
		}
		require.Equal(t, warm, r.auditor.Stats().Made.MRs)
	})
}
