//go:build unported

package rpc

// exactlyOnce makes calls through link failures. With callbacks, every third is one of those.
func exactlyOnce(t *testing.T, r *rig, calls int, callbacks bool) {
	const callers, bound = 64, 8 << 20
	var c *Client
	var peer *Peer
	if callbacks {
		c, peer = r.startWithCallbacks(Config{})
	} else {
		r.listen(Config{})
		c = r.dial(Config{})
	}
	s := r.server
	breaks := []func(){func() { r.faults.KillLinks() }, c.Reconnect, func() { r.faults.KillLinks() }, s.Reconnect}

	var next atomic.Uint32
	var breaking sync.Mutex
	var peak int64
	var all sync.WaitGroup
	for range callers {
		all.Go(func() {
			for id := next.Inc(); int(id) <= calls && !t.Failed(); id = next.Inc() {
				if id%100 == 50 { // each of these ends a link of its own
					breaking.Lock()
					peak = max(peak, s.Stats().ReplyCacheBytes)
					for n := uint64(id / 100); c.Stats().Reconnects <= n && !t.Failed(); time.Sleep(50 * time.Microsecond) {
						if c.Stats().Connected {
							breaks[n%4]()
						}
					}
					breaking.Unlock()
				}
				size := 0
				if id%37 == 0 {
					size = 5000 + int(id%20000)
				}
				if callbacks && id%3 == 0 {
					assert.NoError(t, count(context.Background(), peer, id, 16+max(size, int(id%1000))))
					continue
				}
				assert.NoError(t, count(context.Background(), c, id, size))
			}
		})
	}
	all.Wait()

	require.Len(t, r.runs, calls)
	require.EqualValues(t, calls, r.total.Load(), "each call ran once")
	client, server := c.Stats(), s.Stats()
	require.GreaterOrEqual(t, client.Reconnects, uint64(calls/100))
	require.EqualValues(t, calls, server.Calls+server.Callbacks)
	require.Equal(t, r.name != overTLS, peak > 0, "replies are kept, but for a stream")
	require.LessOrEqual(t, peak, int64(bound))
	require.Zero(t, client.DrainTimeouts+server.DrainTimeouts)
	t.Logf("%d calls, %d callbacks, %d reconnects, %d resends of which %d had run, at most %d bytes of replies kept",
		server.Calls, server.Callbacks, client.Reconnects, client.Resends, server.Resends, peak)
}

// Several clients call and are called, with every size, with deadlines that end calls at any stage, under
// a MaxMemory that makes them wait, and through link failures.
func TestEverythingAtOnce(t *testing.T) {
	each(t, wires(), func(t *testing.T, r *rig) {
		peers := r.notePeers()
		s := r.listen(Config{MaxMemory: 256 << 10, Credits: 4})
		var next atomic.Uint32
		var all sync.WaitGroup
		for range 3 {
			c := r.dial(Config{Callbacks: &r.mux})
			for _, to := range slices.Repeat([]doer{c, await(t, peers)}, 3) {
				all.Go(func() {
					for range scaled(40, 3) {
						id := next.Inc()
						limit := patience
						if id%3 == 0 {
							limit = time.Duration(id%100) * 20 * time.Microsecond
						}
						if id%41 == 0 {
							c.Reconnect()
						}
						ctx, cancel := context.WithTimeout(context.Background(), limit)
						err := count(ctx, to, id, []int{0, 100, 5000, 20000, 60000}[id%5])
						cancel()
						switch {
						case err == nil, errors.Is(err, ErrReplyLost):
							assert.Equal(t, 1, r.ran(id))
						case assert.Less(t, limit, patience, err) && errors.Is(err, ErrNotSent):
							assert.Zero(t, r.ran(id))
						default:
							assert.ErrorIs(t, err, context.DeadlineExceeded)
						}
					}
				})
			}
		}
		all.Wait()
		require.NoError(t, s.Shutdown(r.ctx()))
		for id := range next.Load() {
			require.LessOrEqual(t, r.ran(id+1), 1)
		}
	})
}

func TestCallThatBreaksEveryLink(t *testing.T) {
	for _, replies := range []bool{false, true} {
		each(t, devices()[:1], func(t *testing.T, r *rig) {
			g := r.gate(echo)
			c, ctx := r.start(), r.ctx()
			poisonLinks(r, replies)
			slow := start(ctx, c, &Call{Proc: procTest})
			await(t, g.entered)

			var stop atomic.Bool
			var bystanders sync.WaitGroup
			for b := range uint32(8) {
				bystanders.Go(func() {
					for i := uint32(0); !stop.Load(); i++ {
						assert.NoError(t, count(ctx, c, b<<24|i, int(i%2)*6000))
						assert.Equal(t, 1, r.ran(b<<24|i))
						time.Sleep(time.Millisecond)
					}
				})
			}
			culprits := []<-chan error{
				start(ctx, c, &Call{Proc: procEcho, Args: poison}),
				start(ctx, c, &Call{Proc: procEcho, Args: poison, Idempotent: true}),
			}
			for _, done := range culprits {
				err := await(t, done)
				assert.ErrorIs(t, err, ErrBreaksLink)
				assert.ErrorIs(t, err, ErrOutcomeUnknown)
			}
			stop.Store(true)
			bystanders.Wait()
			g.open()
			require.NoError(t, await(t, slow))
			require.Less(t, c.Stats().Reconnects, uint64(60))
			eventually(t, "the slots are free", func() bool { return c.Stats().InFlight == 0 })
		})
	}
}

func TestExactlyOnce(t *testing.T) {
	each(t, allDevices(), func(t *testing.T, r *rig) { exactlyOnce(t, r, cmp.Or(*stormCalls, scaled(3000, 2000)), false) })
}

// Each message that is posted is searched for the calls' header and for one call's data.
func TestExactlyOnceWithCallbacks(t *testing.T) {
	each(t, []device{devices()[0], srqDevice(), tlsDevice()}, func(t *testing.T, r *rig) {
		header, data := words(testProgram, 1, procCount.Procedure), seeded(3, 16)
		var sawHeader, sawData atomic.Bool
		r.faults.SetHook(func(call verbstest.Call) error {
			for _, wr := range call.Sends {
				if wr.Op == verbs.OpSend {
					sawHeader.CompareAndSwap(false, bytes.Contains(wr.Buf, header))
					sawData.CompareAndSwap(false, bytes.Contains(wr.Buf, data))
				}
			}
			return nil
		})
		exactlyOnce(t, r, cmp.Or(*stormCalls, scaled(3000, 600)), true)
		require.Equal(t, r.name != overTLS, sawHeader.Load())
		require.Equal(t, r.name != overTLS, sawData.Load())
	})
}
