//go:build unported

package rpc

func TestResumeWindowPasses(t *testing.T) {
	r := newRig(t, tcpDevice)
	r.links.ResumeWindow = 50 * time.Millisecond
	g := r.gate(echo)
	c, ctx := r.start(), r.ctx()
	done := start(ctx, c, &Call{Proc: procTest})
	handler := await(t, g.entered)
	r.faults.BlackHoleConnects() // not cutOff, which could miss so short an absence
	c.Reconnect()
	err := await(t, done)
	require.ErrorIs(t, err, ErrOutcomeUnknown)
	require.ErrorIs(t, err, transport.ErrResumeExpired)
	await(t, handler.Done())
	r.faults.Restore()
	require.NoError(t, count(ctx, c, 1, 0), "the client outlives its session")

	require.NoError(t, r.server.Close())
	eventually(t, "the client gives the server up", func() bool {
		c.calls.mu.Lock()
		defer c.calls.mu.Unlock()
		return c.calls.session == nil
	})
	err = count(ctx, c, 2, 0)
	require.ErrorIs(t, err, syscall.ECONNREFUSED)
	require.NotErrorIs(t, err, ErrOutcomeUnknown)
	r.listen(Config{})
	require.NoError(t, count(ctx, c, 2, 0))
}

func TestReplyCache(t *testing.T) {
	const bound = 100 << 10
	r := newRig(t, memDevice)
	g := r.gate(func(_ context.Context, _ *Request, reply *Reply) error { return reply.WriteData(pattern(30000)) })
	s := r.listen(Config{})
	c, ctx := r.dial(Config{}), r.ctx()

	// Ten replies are ready while the client is away, and only three fit.
	var calls []<-chan error
	for i := range 10 {
		calls = append(calls, start(ctx, c, &Call{Proc: procTest, Into: make([]byte, 30000), Idempotent: i < 5}))
		await(t, g.entered)
	}
	cutOff(r, c)
	g.open()
	eventually(t, "the handlers return", func() bool { return s.Stats().Running == 0 })
	require.LessOrEqual(t, s.Stats().ReplyCacheBytes, int64(bound))
	require.GreaterOrEqual(t, s.Stats().Evictions, uint64(7))
	r.faults.Restore()
	lost := 0
	for i, done := range calls {
		if err := await(t, done); err != nil {
			require.ErrorIs(t, err, ErrReplyLost)
			require.GreaterOrEqual(t, i, 5, "an idempotent call runs again")
			lost++
		}
	}
	require.GreaterOrEqual(t, lost, 2)
	require.LessOrEqual(t, len(g.entered), 5, "no other call ran again")

	results, err := c.Call(ctx, procFill, words(4*bound))
	require.NoError(t, err, "a reply larger than the cache gets through on a working link")
	requireSame(t, opaque(pattern(4*bound)), results)
}

func TestIdleClientCostsLittle(t *testing.T) {
	r := newRig(t, memDevice)
	r.links.KeepAlive, r.links.PeerTimeout = 10*time.Millisecond, patience
	c := r.start()
	require.NoError(t, count(r.ctx(), c, 1, 0))
	eventually(t, "the reply is released", func() bool { return r.server.Stats().ReplyCacheBytes == 0 })
	eventually(t, "the worker ends", func() bool { return !strings.Contains(stacks(), "(*workerPool).work") })
	sent := c.Stats().BytesSent
	eventually(t, "keepalives go on", func() bool { return c.Stats().BytesSent > sent+100 })
	require.Zero(t, c.Stats().Reconnects)
}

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
