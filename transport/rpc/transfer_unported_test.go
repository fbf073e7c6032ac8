//go:build unported

package rpc

func TestBuffersAreNotCopied(t *testing.T) {
	each(t, devices(), func(t *testing.T, r *rig) {
		var mu sync.Mutex
		spans := make(map[verbs.Opcode][]uintptr)
		var seen uintptr
		r.faults.SetHook(func(call verbstest.Call) error {
			mu.Lock()
			defer mu.Unlock()
			for _, wr := range call.Sends {
				spans[wr.Op] = append(spans[wr.Op], region.Address(wr.Buf))
			}
			return nil
		})
		r.mux.Handle(procTest, func(_ context.Context, req *Request, reply *Reply) error {
			data, _, _ := Opaque(req.Args)
			mu.Lock()
			defer mu.Unlock()
			seen = region.Address(data)
			return reply.WriteData(data)
		})
		call := Call{Proc: procTest, Data: r.buffer(100000), Into: r.buffer(100000)}
		c := r.start()
		windows := hasWindows(c)
		require.NoError(t, c.Do(r.ctx(), &call))
		require.Less(t, c.Stats().BulkBytes, int64(4*100000), "the Buffers and the server's block, but no bounce block")
		mu.Lock()
		defer mu.Unlock()
		if windows {
			require.Equal(t, []uintptr{region.Address(call.Data), region.Address(call.Into)}, spans[verbs.OpBind])
		}
		require.Equal(t, []uintptr{seen}, spans[verbs.OpRead])
		require.Equal(t, []uintptr{seen}, spans[verbs.OpWrite])
	})
}

func TestSteadyStateRegistersNothing(t *testing.T) {
	each(t, devices()[:1], func(t *testing.T, r *rig) {
		c, ctx := r.start(), r.ctx()
		if !hasWindows(c) {
			t.Skip("the device lacks memory windows, so each chunk is a registration")
		}
		call := Call{Proc: procBulk, Args: words(0), Data: pattern(64 << 10), Into: make([]byte, 64<<10)}
		const calls = 300 // more than a window has keys
		for i := range calls {
			require.NoError(t, c.Do(ctx, &call))
			if i%50 == 0 {
				c.Reconnect()
			}
		}
		made := r.auditor.Stats().Made
		require.Less(t, made.MRs, int64(calls/10))
		require.Less(t, made.Windows, int64(calls/10))
	})
}
