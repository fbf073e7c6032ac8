package rpc

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"

	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/soft"
	"github.com/goxprt/xprt/verbs/verbstest"
)

// These tests run the client against the server on RFC 8166.

// foreign returns d with the hello cut from each request, so that each end takes the other for a peer that is not xprt.
func foreign(d device) device {
	return device{d.name + "-foreign", func() verbs.Provider { return withoutHello{d.make()} }, d.addr}
}

func allForeign(all []device) (foreigns []device) {
	for _, d := range all {
		foreigns = append(foreigns, foreign(d))
	}
	return foreigns
}

type (
	withoutHello         struct{ verbs.Provider }
	endpointWithoutHello struct{ verbs.Endpoint }
)

func (p withoutHello) Resolve(ctx context.Context, addr string, opt verbs.PathOptions) (verbs.Endpoint, error) {
	ep, err := p.Provider.Resolve(ctx, addr, opt)
	if err != nil {
		return nil, err
	}
	return endpointWithoutHello{ep}, nil
}

func (e endpointWithoutHello) Connect(ctx context.Context, p verbs.ConnParams) (verbs.ConnParams, error) {
	p.Data = p.Data[:len(linuxData())]
	return e.Endpoint.Connect(ctx, p)
}

// countForeign is count for a server that must be told the size of the results.
func countForeign(ctx context.Context, c *Client, id uint32, size int, idempotent bool) error {
	return count(ctx, doerFunc(func(ctx context.Context, call *Call) error {
		if call.Idempotent = idempotent; call.Into == nil {
			call.MaxResults = 16 + size
		}
		return c.Do(ctx, call)
	}), id, size)
}

type doerFunc func(context.Context, *Call) error

func (f doerFunc) Do(ctx context.Context, call *Call) error { return f(ctx, call) }

func TestForeignCallsOfEverySize(t *testing.T) {
	const most = 2<<20 + 1 // more than two of the server's pieces
	sizes := []int{0, 1, 3, 4, 64 << 10, most}
	for n := 4096 - 140; n < 4096; n += scaled(4, 20) + 1 { // where each kind of message stops being inline
		sizes = append(sizes, n)
	}
	each(t, allForeign(allDevices()), func(t *testing.T, r *rig) {
		in, out := r.buffer(most+1), r.buffer(most+1)
		c, ctx := r.start(), r.ctx()
		for _, n := range sizes {
			data, tag := pattern(n), words(uint32(n))

			long := Call{Proc: procEcho, Args: opaque(data), MaxResults: n + 8}
			require.NoError(t, c.Do(ctx, &long), n)
			requireSame(t, opaque(data), long.Results, n)

			// A Read chunk, with the result in the stream.
			call := Call{Proc: procBulk, Args: tag, Data: data, MaxResults: n + 16}
			require.NoError(t, c.Do(ctx, &call), n)
			requireSame(t, slices.Concat(tag, opaque(data), tag), call.Results, n)
			require.Nil(t, call.ResultData)

			// A Read and a Write chunk: bounced, and then in Buffers at an odd address.
			for _, call := range []Call{
				{Proc: procBulk, Args: tag, Data: data, Into: make([]byte, n)},
				{Proc: procBulk, Args: tag, Data: append(in[1:1], data...), Into: out[1:]},
			} {
				require.NoError(t, c.Do(context.Background(), &call), n)
				require.Equal(t, slices.Concat(tag, tag, tag), call.Results, "the length word stays")
				requireSame(t, data, call.ResultData, n)
				require.Equal(t, region.Address(call.Into), region.Address(call.ResultData))
			}
		}
		require.True(t, c.Stats().Foreign)
		require.Zero(t, c.Stats().Reconnects)
	})
}

func TestForeignCallWithEveryChunk(t *testing.T) {
	each(t, allForeign(devices()), func(t *testing.T, r *rig) {
		r.mux.Handle(procTest, func(_ context.Context, req *Request, reply *Reply) error {
			_ = reply.WriteData(req.Args[:20001])
			_, err := reply.Write(req.Args)
			return err
		})
		call := Call{Proc: procTest, Args: pattern(30000), Data: pattern(5001), Into: make([]byte, 25000), MaxResults: 40000}
		require.NoError(t, r.start().Do(r.ctx(), &call))
		requireSame(t, call.Args[:20001], call.ResultData)
		requireSame(t, slices.Concat(words(20001), call.Args, opaque(call.Data)), call.Results)
	})
}

func TestOnePortServesBothKindsOfClient(t *testing.T) {
	each(t, append(devices(), srqDevice()), func(t *testing.T, r *rig) {
		c := r.start()
		r.links.Provider = withoutHello{r.auditor}
		other := r.dial(Config{})
		for id, client := range []*Client{c, other} {
			require.NoError(t, countForeign(r.ctx(), client, uint32(id), largeSize, false))
			require.Equal(t, client == other, client.Stats().Foreign)
		}
	})
}

// Both ends must have a receive posted for each call, or a link without retries would fail.
func TestForeignDefaultCredits(t *testing.T) {
	for limit, credits := range map[int64]int{1 << 30: 64, 8 << 20: 16} {
		t.Run(fmt.Sprint(credits), func(t *testing.T) {
			each(t, allForeign(devicesPinning(t, limit)), func(t *testing.T, r *rig) {
				r.links.RNRRetries, r.links.Sharing = -1, transport.ShareAlways
				g := r.gate(echo)
				c := r.start()
				var calls []<-chan error
				for range 2 * credits {
					calls = append(calls, start(r.ctx(), c, &Call{Proc: procTest, Args: pattern(4000)}))
				}
				eventually(t, "the credits are used", func() bool { return len(g.entered) >= credits })
				eventually(t, "all calls have begun", func() bool { return int(c.Stats().Calls) == len(calls) })
				require.Equal(t, credits, c.Stats().InFlight)
				g.open()
				for _, done := range calls {
					require.NoError(t, await(t, done))
				}
				require.Zero(t, c.Stats().Reconnects)
			})
		})
	}
}

func TestForeignCallsWithUnequalSettings(t *testing.T) {
	each(t, allForeign(devices()), func(t *testing.T, r *rig) {
		r.listen(Config{Inline: 128 << 10, Credits: 4})
		large, small := r.dial(Config{Inline: 256 << 10, Credits: 1}), r.dial(Config{Inline: 1 << 10, Credits: 200})
		r.links.RecvDepth, r.links.SendDepth, r.links.BufferSize = 4, 4, 2000
		for _, c := range []*Client{large, small, r.dial(Config{})} {
			for id, size := range []int{0, 900, 1500, 3000, 100 << 10, 200 << 10} {
				require.NoError(t, countForeign(r.ctx(), c, uint32(id), size, false), size)
			}
			require.Zero(t, c.Stats().Reconnects)
		}
	})
}

func TestOnlyAnIdempotentCallIsSentAgain(t *testing.T) {
	each(t, allForeign(devices()), func(t *testing.T, r *rig) {
		xids := make(chan uint32, 2*maxResends)
		r.mux.Handle(procTest, func(ctx context.Context, req *Request, _ *Reply) error {
			xids <- req.XID
			req.Peer.assoc.Reconnect()
			<-ctx.Done()
			return nil
		})
		c := r.start()
		for idempotent, runs := range map[bool]int{false: 1, true: 1 + maxResends} {
			err := c.Do(r.ctx(), &Call{Proc: procTest, Idempotent: idempotent})
			require.ErrorIs(t, err, ErrOutcomeUnknown)
			require.NotErrorIs(t, err, ErrNotSent)
			require.NoError(t, countForeign(r.ctx(), c, 1, 0, false))
			require.Len(t, xids, runs)
			for first := <-xids; len(xids) > 0; {
				require.Equal(t, first, <-xids)
			}
		}
	})
}

func TestForeignCallsWaitForTheNextServer(t *testing.T) {
	each(t, allForeign(devices()), func(t *testing.T, r *rig) {
		c := r.start()
		require.NoError(t, r.server.Close())
		eventually(t, "the link is lost", func() bool { return !c.Stats().Connected })
		require.ErrorIs(t, c.Do(r.ctx(), &Call{Proc: procEcho, NoWait: true}), ErrNotSent)
		waiting := async(func() error { return countForeign(r.ctx(), c, 1, 9000, false) })
		r.listen(Config{})
		require.NoError(t, await(t, waiting))
		require.Equal(t, 1, r.ran(1))
	})
}

func TestForeignServerShutsDownAfterItsCalls(t *testing.T) {
	each(t, allForeign(devices()), func(t *testing.T, r *rig) {
		g := r.gate(echo)
		c := r.start()
		running := start(r.ctx(), c, &Call{Proc: procTest, Data: pattern(9000), MaxResults: 10000})
		await(t, g.entered)
		require.False(t, r.server.dismiss())
		before := r.server.Stats().BytesReceived
		late := async(func() error { return countForeign(r.ctx(), c, 1, 0, false) })
		eventually(t, "the late call has come", func() bool { return r.server.Stats().BytesReceived > before })
		stopped := async(func() error { return r.server.Shutdown(context.Background()) })
		g.open()
		require.NoError(t, await(t, running))
		require.NoError(t, await(t, stopped))
		require.ErrorIs(t, await(t, late), ErrOutcomeUnknown)
		require.Zero(t, r.ran(1))
	})
}

// checkOutcome checks what a call has returned while links fail. It reports whether the call has succeeded.
func checkOutcome(r *rig, id uint32, idempotent bool, err error) bool {
	switch ran := r.ran(id); {
	case err == nil:
		assert.Positive(r.t, ran)
	case errors.Is(err, ErrNotSent):
		assert.ErrorIs(r.t, err, verbstest.ErrInjected, "only the device's refusal keeps a call from being sent")
		assert.Zero(r.t, ran)
	default:
		assert.ErrorIs(r.t, err, ErrOutcomeUnknown)
	}
	assert.True(r.t, idempotent || r.ran(id) <= 1, "call %d ran twice", id)
	return err == nil
}

func TestForeignStorm(t *testing.T) {
	each(t, allForeign(allDevices()), func(t *testing.T, r *rig) {
		const callers = 32
		calls := uint32(scaled(1500, 500))
		c, ctx := r.start(), r.ctx()
		breaks := []func(){func() { r.faults.KillLinks() }, c.Reconnect, r.server.Reconnect}
		var next atomic.Uint32
		var breaking sync.RWMutex
		var all sync.WaitGroup
		for range callers {
			all.Go(func() {
				for id := next.Inc(); id <= calls && !t.Failed(); id = next.Inc() {
					if id%100 == 50 {
						breaks[id/100%3]()
						breaking.Lock() // until the calls that it hit have ended, so that none uses up its resends
						assert.NoError(t, c.Do(ctx, &Call{Proc: procEcho, Idempotent: true}))
						breaking.Unlock()
					}
					idempotent, size := id%3 != 0, []int{0, 0, 0, 100, 5000, 0, 70000}[id%7]
					breaking.RLock()
					err := countForeign(ctx, c, id, size, idempotent)
					breaking.RUnlock()
					assert.True(t, checkOutcome(r, id, idempotent, err) || !idempotent, err)
				}
			})
		}
		all.Wait()
		for id := uint32(3); id <= calls; id += 3 {
			require.LessOrEqual(t, r.ran(id), 1)
		}
		stats := c.Stats()
		require.Positive(t, stats.Reconnects)
		require.Zero(t, stats.DrainTimeouts+r.server.Stats().DrainTimeouts)
	})
}

// foreignWorkload makes calls of each kind, one of which it gives up, and returns how many have failed.
func foreignWorkload(ctx context.Context, r *rig, c *Client, id uint32, buf []byte) (failed int) {
	for i, size := range []int{0, 9000, 9000} {
		id, idempotent := id+uint32(i), i > 0
		if !checkOutcome(r, id, idempotent, countForeign(ctx, c, id, size, idempotent)) {
			failed++
		}
	}
	half := len(buf) / 2
	call := Call{Proc: procBulk, Args: words(id), Data: append(buf[:0], seeded(id, half)...), Into: buf[half:], Idempotent: true}
	brief, cancel := context.WithTimeout(ctx, time.Duration(id%50)*10*time.Microsecond)
	defer cancel()
	_ = c.Do(brief, &call) // it may end in any way
	clear(call.Into)
	if err := c.Do(ctx, &call); err != nil {
		assert.True(r.t, errors.Is(err, verbstest.ErrInjected) || errors.Is(err, ErrOutcomeUnknown), err)
		return failed + 1
	}
	assert.True(r.t, bytes.Equal(seeded(id, half), call.ResultData), "the data came back changed")
	return failed
}

func TestEachVerbsCallFailsOnForeignLinks(t *testing.T) {
	for _, d := range allForeign(devices()) {
		t.Run(d.name, func(t *testing.T) {
			for n, spared := 1, 0; spared < scaled(30, 1) && !t.Failed(); n += scaled(1, 9) {
				t.Run(fmt.Sprint(n), func(t *testing.T) {
					r := newRig(t, d)
					buf := r.buffer(20000)
					r.listen(Config{Credits: 2})
					c, ctx := r.dial(Config{Credits: 2}), r.ctx()
					r.faults.FailCall(n)
					failed := foreignWorkload(ctx, r, c, 10, buf)
					c.Reconnect()
					require.LessOrEqual(t, failed, 1, r.faults.Failed())
					require.NoError(t, countForeign(ctx, c, 1, 0, true), r.faults.Failed())
					require.NoError(t, c.Close())
					require.NoError(t, r.server.Close())
					if r.faults.Failed() == "" {
						spared++
					}
				})
			}
		})
	}
}

func TestForeignChaos(t *testing.T) {
	seed := verbstest.Seed(t)
	each(t, allForeign(allDevices()), func(t *testing.T, r *rig) {
		const callers, size = 8, 20000
		buf := r.buffer(callers * size)
		c, ctx := r.start(), r.ctx()
		stop := r.faults.Chaos(verbstest.ChaosConfig{Seed: seed, Every: 1500, Pause: 3 * time.Millisecond})
		var all sync.WaitGroup
		for g := range callers {
			all.Go(func() {
				for i := range scaled(10, 4) {
					foreignWorkload(ctx, r, c, uint32(g*1000+i*3), buf[g*size:][:size])
				}
			})
		}
		all.Wait()
		stop()
		require.NoError(t, countForeign(ctx, c, 1e6, size, true))
	})
}

func TestPlacedProcedureGetsItsDataOrRefusesAForeignCall(t *testing.T) {
	each(t, append(allForeign(devices()), device{"onc", memDevice.make, "onc://127.0.0.1:0"}), func(t *testing.T, r *rig) {
		var placed []byte
		var runs atomic.Int32
		r.mux.Place(procTest, func(context.Context, *Request, int) (Placement, error) { return Placement{Into: placed}, nil })
		r.mux.Handle(procTest, func(_ context.Context, req *Request, _ *Reply) error {
			runs.Inc()
			assert.Equal(t, words(7), req.Args)
			assert.True(t, bytes.Equal(pattern(50001), req.Data))
			return nil
		})
		buffer := r.buffer(50001)
		c := r.start()
		require.ErrorIs(t, c.Do(r.ctx(), &Call{Proc: procTest, Args: words(7), Data: pattern(100)}), ErrGarbageArgs)
		require.Zero(t, runs.Load())
		for _, placed = range [][]byte{nil, make([]byte, 50001), buffer} {
			err := c.Do(r.ctx(), &Call{Proc: procTest, Args: words(7), Data: pattern(50001)})
			if r.name == "onc" { // it has no chunks
				require.ErrorIs(t, err, ErrGarbageArgs)
				continue
			}
			require.NoError(t, err)
			require.True(t, placed == nil || bytes.Equal(pattern(50001), placed))
		}
	})
}

func TestOversizedForeignCallWaitsForNothing(t *testing.T) {
	r := newRig(t, foreign(memDevice))
	g := r.gate(echo)
	s := r.listen(Config{MaxPayload: 1 << 20, MaxMemory: 2 << 20})
	c := r.dial(Config{})
	held := start(r.ctx(), c, &Call{Proc: procTest, Data: pattern(1<<20 - 8), MaxResults: 1 << 20})
	await(t, g.entered)
	before := s.Stats().BytesReceived
	for _, call := range []Call{{Data: make([]byte, 1<<20+8)}, {Data: make([]byte, 32<<20)}, {Args: make([]byte, 32<<20)}} {
		call.Proc = procEcho
		require.ErrorIs(t, c.Do(r.ctx(), &call), ErrChunk)
	}
	require.Less(t, s.Stats().BytesReceived-before, uint64(4096), "nothing was fetched")
	g.open()
	require.NoError(t, await(t, held))
}

func TestRefusedForeignClientsLongCallIsNotFetched(t *testing.T) {
	r := newRig(t, foreign(memDevice))
	r.mux.Admit(func(*Peer) error { return errors.New("not you") })
	err := r.start().Do(r.ctx(), &Call{Proc: procEcho, Args: make([]byte, 1<<20)})
	require.ErrorIs(t, err, AuthRejectedCredential)
	require.Less(t, r.server.Stats().BytesReceived, uint64(4096))
}

// noteSpans returns a function that lists where the work requests of one kind have started.
func noteSpans(r *rig) func(verbs.Opcode) []uintptr {
	var mu sync.Mutex
	spans := make(map[verbs.Opcode][]uintptr)
	r.faults.SetHook(func(call verbstest.Call) error {
		mu.Lock()
		defer mu.Unlock()
		for _, wr := range call.Sends {
			if len(wr.Buf) > 0 {
				spans[wr.Op] = append(spans[wr.Op], region.Address(wr.Buf))
			}
		}
		return nil
	})
	return func(op verbs.Opcode) []uintptr {
		mu.Lock()
		defer mu.Unlock()
		return slices.Clone(spans[op])
	}
}

// serveFrom has procTest place its Data in store, and lend it back.
func (r *rig) serveFrom(store []byte) {
	var uses atomic.Int32
	r.mux.Place(procTest, func(context.Context, *Request, int) (Placement, error) {
		uses.Inc()
		return Placement{Into: store, Done: func(error) { uses.Dec() }}, nil
	})
	r.mux.Handle(procTest, func(_ context.Context, req *Request, reply *Reply) error {
		uses.Inc()
		return reply.Lend(req.Data, func() { uses.Dec() })
	})
	// The lending ends a little after the reply, and before the Buffer can be closed.
	r.t.Cleanup(func() { eventually(r.t, "the store is given back", func() bool { return uses.Load() == 0 }) })
}

func TestForeignCallsCopyNoBuffer(t *testing.T) {
	each(t, allForeign(devices()), func(t *testing.T, r *rig) {
		const size = 100000
		spans, store := noteSpans(r), r.buffer(size)
		call := Call{Proc: procTest, Data: append(r.buffer(size)[:0], pattern(size)...), Into: r.buffer(size)}
		r.serveFrom(store)
		require.NoError(t, r.start().Do(r.ctx(), &call))
		requireSame(t, pattern(size), call.ResultData)
		require.EqualValues(t, 3*size, region.Mapped(), "the Buffers, and no block")
		require.Equal(t, []uintptr{region.Address(store)}, spans(verbs.OpRead))
		require.Equal(t, []uintptr{region.Address(store)}, spans(verbs.OpWrite))
	})
}

func TestForeignCallsRegisterNothingInTheSteadyState(t *testing.T) {
	r := newRig(t, foreign(memDevice))
	c, ctx := r.start(), r.ctx()
	call := Call{Proc: procBulk, Args: words(0), Data: pattern(64 << 10), Into: make([]byte, 64<<10)}
	const calls = 400 // more than a window has keys
	for i := range calls {
		require.NoError(t, c.Do(ctx, &call))
		if i%100 == 0 {
			c.Reconnect()
		}
	}
	made := r.auditor.Stats().Made
	require.Less(t, made.MRs, int64(calls/10))
	require.Less(t, made.Windows, int64(calls/10))
}

// These wrap a listener's device, to show each registration to a function that may refuse it.
type (
	spiedProvider struct {
		verbs.Provider
		spy registrationSpy
	}
	spiedListener struct {
		verbs.Listener
		spy registrationSpy
	}
	spiedEndpoint struct {
		verbs.Endpoint
		spy registrationSpy
	}
	spiedDevice struct {
		verbs.Device
		spy registrationSpy
	}
	spiedPD struct {
		verbs.PD
		spy registrationSpy
	}
	registrationSpy *func(buf []byte, access verbs.Access) error
)

// spyOnServer shows the registrations of the rig's next server to spy.
func (r *rig) spyOnServer(spy func(buf []byte, access verbs.Access) error) {
	r.links.Provider = spiedProvider{r.auditor, &spy}
}

func (p spiedProvider) Listen(addr string, opt verbs.ListenOptions) (verbs.Listener, error) {
	ln, err := p.Provider.Listen(addr, opt)
	return spiedListener{ln, p.spy}, err
}

func (l spiedListener) Next() (verbs.Endpoint, verbs.ConnParams, error) {
	ep, params, err := l.Listener.Next()
	return spiedEndpoint{ep, l.spy}, params, err
}

func (e spiedEndpoint) Device() verbs.Device { return spiedDevice{e.Endpoint.Device(), e.spy} }

func (e spiedEndpoint) CreateQP(pd verbs.PD, cfg verbs.QPConfig) (verbs.QP, error) {
	return e.Endpoint.CreateQP(pd.(spiedPD).PD, cfg)
}

func (d spiedDevice) AllocPD() (verbs.PD, error) {
	pd, err := d.Device.AllocPD()
	return spiedPD{pd, d.spy}, err
}

func (p spiedPD) Register(buf []byte, access verbs.Access) (verbs.MR, error) {
	if err := (*p.spy)(buf, access); err != nil {
		return nil, err
	}
	return p.PD.Register(buf, access)
}

func (p spiedPD) AllocWindow() (verbs.Window, error) {
	return p.PD.(verbs.WindowAllocator).AllocWindow()
}

func TestBufferTooLargeForOneRegistrationMovesInParts(t *testing.T) {
	softwareOnly(t)
	each(t, []device{foreign(memDevice), memDevice}, func(t *testing.T, r *rig) {
		const size = 256 << 10
		store := r.buffer(8 << 20)
		var refused, parts atomic.Int32
		r.spyOnServer(func(buf []byte, _ verbs.Access) error {
			if len(buf) == len(store) {
				refused.Inc()
				return syscall.EINVAL
			}
			if region.Address(buf) == region.Address(store) {
				parts.Inc()
			}
			return nil
		})
		r.serveFrom(store)
		c := r.start()
		for range 3 {
			call := Call{Proc: procTest, Data: pattern(size), Into: make([]byte, size)}
			require.NoError(t, c.Do(r.ctx(), &call))
			requireSame(t, call.Data, call.ResultData)
		}
		require.EqualValues(t, 1, refused.Load(), "the refusal is remembered")
		require.EqualValues(t, 6, parts.Load(), "nothing is copied")
		require.Zero(t, c.Stats().Reconnects)
	})
}

func TestBufferIsRegisteredWholeOnceItsDeviceWorksAgain(t *testing.T) {
	softwareOnly(t)
	each(t, []device{foreign(memDevice), memDevice}, func(t *testing.T, r *rig) {
		const size = 256 << 10
		store := r.buffer(8 << 20)
		var works, whole atomic.Bool
		r.spyOnServer(func(buf []byte, _ verbs.Access) error {
			if region.Address(buf) == region.Address(store) && !works.Load() {
				return syscall.EIO
			}
			if len(buf) == len(store) {
				whole.Store(true)
			}
			return nil
		})
		r.serveFrom(store)
		c, call := r.start(), Call{Proc: procTest, Data: pattern(size), Into: make([]byte, size)}
		if err := c.Do(r.ctx(), &call); c.Stats().Foreign { // xprt peers copy instead
			require.ErrorIs(t, err, ErrOutcomeUnknown)
		}
		works.Store(true)
		require.NoError(t, c.Do(r.ctx(), &call))
		require.True(t, whole.Load(), "a passing fault costs a registration for each transfer")
	})
}

// A device may reorder its accesses only to memory that takes no window.
func TestServerRegistersNeitherHandlersMemoryNorRightsToBind(t *testing.T) {
	r := newRig(t, foreign(memDevice))
	var mu sync.Mutex
	var regions [][]byte
	r.spyOnServer(func(buf []byte, access verbs.Access) error {
		assert.Zero(t, access&(verbs.AccessBind|verbs.AccessRemoteRead|verbs.AccessRemoteWrite))
		mu.Lock()
		defer mu.Unlock()
		regions = append(regions, buf)
		return nil
	})
	args := make(chan []byte, 1)
	r.mux.Handle(procTest, func(_ context.Context, req *Request, reply *Reply) error {
		args <- req.Args
		return reply.WriteData(req.Args)
	})
	require.NoError(t, r.start().Do(r.ctx(), &Call{Proc: procTest, Args: pattern(50000), Into: make([]byte, 50000)}))
	at := region.Address(<-args)
	mu.Lock()
	defer mu.Unlock()
	require.NotEmpty(t, regions)
	for _, buf := range regions {
		require.False(t, at >= region.Address(buf) && at < region.Address(buf)+uintptr(len(buf)))
	}
}

func TestEachForeignClientHasItsOwnDomainWithoutWindows(t *testing.T) {
	r := newRig(t, memWith(soft.Personality{Name: "windowless", NoWindows: true}))
	s := r.listen(Config{})
	var clients []*raw
	for range 3 {
		clients = append(clients, r.rawClient(linuxData()))
	}
	require.EqualValues(t, 2*len(clients), r.auditor.Stats().Open.PDs, "one at each end of each link")
	for _, w := range clients {
		w.hangUp()
	}
	eventually(t, "the server's go with their links", func() bool {
		return s.Stats().Clients == 0 && int(r.auditor.Stats().Open.PDs) == len(clients)
	})
}
