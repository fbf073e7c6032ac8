package rpc

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"

	"github.com/goxprt/xprt/internal/cable"
	"github.com/goxprt/xprt/transport"
)

// fleet starts n servers, each at an address of its own, and returns those.
func (r *rig) fleet(n int, cfg Config) (addrs []string) {
	first := r.addr
	for i := range n {
		if r.addr = first; first == memDevice.addr {
			r.addr = fmt.Sprint(first, i)
		}
		addrs = append(addrs, r.listen(cfg).URL())
	}
	return addrs
}

func (r *rig) pool(addrs []string, cfg Config) *Pool {
	p, err := NewPool(addrs, r.config(cfg))
	require.NoError(r.t, err)
	r.t.Cleanup(func() { _ = p.Close() })
	return p
}

// readyPool returns a Pool that has reached all its servers, by one call.
func (r *rig) readyPool(addrs []string, cfg Config) *Pool {
	p := r.pool(addrs, cfg)
	require.NoError(r.t, p.Do(r.ctx(), &Call{Proc: procEcho}))
	r.awaitReady(p, len(addrs))
	return p
}

func (r *rig) awaitReady(p *Pool, n int) {
	eventually(r.t, fmt.Sprint(n, " servers are ready"), func() bool { return p.Stats().Ready == n })
}

// spread makes n calls, one at a time, and returns how many each server has got.
func (r *rig) spread(p *Pool, n int) (got []int) {
	for _, s := range r.servers {
		got = append(got, -int(s.Stats().Calls))
	}
	for range n {
		require.NoError(r.t, p.Do(r.ctx(), &Call{Proc: procEcho}))
	}
	for i, s := range r.servers {
		got[i] += int(s.Stats().Calls)
	}
	return got
}

// busy returns the one server that runs a handler.
func (r *rig) busy() *Server {
	for _, s := range r.servers {
		if s.ctx.Err() == nil && s.Stats().Running > 0 {
			return s
		}
	}
	require.FailNow(r.t, "no server runs a handler")
	return nil
}

func TestPoolDialsAtItsFirstCallAndSpreadsCalls(t *testing.T) {
	plain := device{"tcp-onc", tcpDevice.make, "onc://127.0.0.1:0"}
	each(t, append(devices(), plain), func(t *testing.T, r *rig) {
		addrs := r.fleet(3, Config{})
		p := r.pool(append(addrs, " "+addrs[0]), Config{Links: 2})
		require.Empty(t, p.Stats().Servers)
		require.NoError(t, count(r.ctx(), p, 1, 100000))
		r.awaitReady(p, 3)
		require.Equal(t, []int{10, 10, 10}, r.spread(p, 30))

		require.NoError(t, p.Close())
		stats := p.Stats()
		require.EqualValues(t, 31, stats.Calls)
		require.Greater(t, stats.BytesSent, uint64(100000))
		require.Zero(t, stats.Ready)
		_, err := p.Call(r.ctx(), procEcho, nil)
		require.ErrorIs(t, err, net.ErrClosed)
		require.ErrorIs(t, err, ErrNotSent)
		require.ErrorIs(t, p.SetAddrs(addrs), net.ErrClosed)
		require.ErrorIs(t, p.Close(), net.ErrClosed)
	})
}

func TestPoolPassesABusyServer(t *testing.T) {
	r := newRig(t, memDevice)
	g := r.gate(echo)
	p := r.readyPool(r.fleet(3, Config{}), Config{})
	held := async(func() error { return p.Do(r.ctx(), &Call{Proc: procTest}) })
	await(t, g.entered)
	require.ElementsMatch(t, []int{0, 5, 5}, r.spread(p, 10))
	require.NoError(t, p.Close())
	err := await(t, held)
	require.ErrorIs(t, err, net.ErrClosed)
	require.NotErrorIs(t, err, ErrNotSent)
}

func TestPausedServerHoldsUpOnlyItsOwnCalls(t *testing.T) {
	r := newRig(t, tcpDevice)
	addrs := r.fleet(2, Config{})
	path := cable.New(t, r.servers[0].Addr().String())
	p := r.readyPool([]string{path.URL, addrs[1]}, Config{})
	require.Equal(t, []int{2, 2}, r.spread(p, 4))
	path.Silence()
	for p.Stats().Servers[0].Failures == 0 {
		paused := p.Stats().Servers[0]
		ctx, giveUp := context.WithCancel(r.ctx())
		done := async(func() error { return p.Do(ctx, &Call{Proc: procEcho}) })
		eventually(t, "the call ends, or is held", func() bool { return len(done) > 0 || p.Stats().Servers[0].BytesSent > paused.BytesSent })
		giveUp()
		if err := await(t, done); err != nil {
			require.ErrorIs(t, err, context.Canceled)
		}
	}
	require.Equal(t, []int{0, 20}, r.spread(p, 20), "the call that was given up still counts")
	path.Mend()
	eventually(t, "it takes calls again", func() bool { return r.spread(p, 2)[1] == 1 })
}

func TestPoolPassesAServerWithoutALink(t *testing.T) {
	r := newRig(t, memDevice)
	p := r.readyPool(r.fleet(2, Config{}), Config{})
	r.faults.BlackHoleConnects()
	r.servers[0].Reconnect()
	r.awaitReady(p, 1)
	require.Equal(t, []int{0, 6}, r.spread(p, 6))

	r.servers[1].Reconnect()
	r.awaitReady(p, 0)
	require.ErrorIs(t, p.Do(r.ctx(), &Call{Proc: procEcho, NoWait: true}), ErrNotSent)
	waiting := async(func() error { return count(r.ctx(), p, 1, 0) })
	eventually(t, "the call waits", p.hasWaiters)
	r.faults.Restore()
	require.NoError(t, await(t, waiting))
}

func (p *Pool) hasWaiters() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.changed != nil
}

func TestCallThatWaitsForACreditLeavesAServerThatGoesAway(t *testing.T) {
	r := newRig(t, memDevice)
	g := r.gate(echo)
	addrs := r.fleet(2, Config{})
	p := r.readyPool(addrs[:1], Config{Credits: 1})
	held := async(func() error { return p.Do(r.ctx(), &Call{Proc: procTest}) })
	await(t, g.entered)
	inLine := async(func() error { return count(r.ctx(), p, 1, 0) })
	eventually(t, "the call is in line", func() bool { return p.Stats().CreditStalls == 1 })
	require.NoError(t, p.SetAddrs(addrs))
	stopped := async(func() error { return r.servers[0].Shutdown(r.ctx()) })
	require.NoError(t, await(t, inLine))
	g.open()
	require.NoError(t, await(t, held))
	require.NoError(t, await(t, stopped))
	require.Zero(t, p.Stats().Resends)
}

func TestPoolResendsOnlyIdempotentCalls(t *testing.T) {
	for _, idempotent := range []bool{false, true} {
		t.Run(fmt.Sprint(idempotent), func(t *testing.T) {
			r := newRig(t, memDevice)
			g := r.gate(echo)
			p := r.readyPool(r.fleet(2, Config{}), Config{})
			done := async(func() error { return p.Do(r.ctx(), &Call{Proc: procTest, Idempotent: idempotent}) })
			await(t, g.entered)
			dead := r.busy()
			r.addr = dead.URL()
			require.NoError(t, dead.Close())
			g.open()
			if err := await(t, done); idempotent {
				require.NoError(t, err)
				require.Len(t, g.entered, 1)
			} else {
				require.ErrorIs(t, err, ErrOutcomeUnknown)
				require.NotErrorIs(t, err, ErrNotSent)
				require.Empty(t, g.entered)
			}
			r.listen(Config{})
			r.awaitReady(p, 2) // with no call to prompt it
		})
	}
}

func TestRetryBudgetStopsCallsThatEndTheirSessions(t *testing.T) {
	const budget = maxResends + 1
	r := newRig(t, memDevice)
	var runs atomic.Int64
	r.mux.Handle(procTest, func(_ context.Context, req *Request, _ *Reply) error {
		runs.Inc()
		req.Peer.assoc.End(nil)
		return nil
	})
	p := r.readyPool(r.fleet(2, Config{}), Config{Credits: budget})
	resends := func() int {
		require.ErrorIs(t, p.Do(r.ctx(), &Call{Proc: procTest, Idempotent: true}), ErrOutcomeUnknown)
		return int(runs.Swap(0)) - 1
	}
	require.Equal(t, maxResends, resends())
	require.Equal(t, 3, resends(), "the free one, and the rest of the budget")
	require.Equal(t, 1, resends())
	r.spread(p, resendCost)
	require.Equal(t, 2, resends())
}

func TestSetAddrsLetsCallsAndStreamsFinish(t *testing.T) {
	r := newRig(t, memDevice)
	g, held := r.gate(echo), r.holdStreams()
	addrs := r.fleet(3, Config{})
	p := r.readyPool(addrs[:1], Config{})
	running := async(func() error { return p.Do(r.ctx(), &Call{Proc: procTest}) })
	await(t, g.entered)
	s := must(p.Open(r.ctx(), &Call{Proc: procStream}))
	handler := await(t, held)

	require.NoError(t, p.SetAddrs(addrs[1:2]))
	require.Error(t, p.SetAddrs([]string{addrs[2], "nonsense"}))
	require.Equal(t, []int{0, 4, 0}, r.spread(p, 4))
	kept := r.servers[1].snapshot()
	require.NoError(t, p.SetAddrs(addrs[1:]))
	r.awaitReady(p, 2)
	require.Equal(t, kept, r.servers[1].snapshot())

	g.open()
	require.NoError(t, await(t, running))
	require.NoError(t, handler.Send(words(1)))
	requireMessage(t, s, words(1))
	sent := p.Stats().BytesSent
	handler.result <- nil
	require.ErrorIs(t, recvError(s), io.EOF)
	eventually(t, "the connection is closed", func() bool { return r.servers[0].Stats().Clients == 0 })
	require.GreaterOrEqual(t, p.Stats().BytesSent, sent)
}

func TestSetAddrsUnderLoadFailsNoCall(t *testing.T) {
	r := newRig(t, memDevice)
	addrs := r.fleet(3, Config{})
	p := r.pool(addrs, Config{})
	var ids atomic.Uint32
	var stop atomic.Bool
	var callers []<-chan error
	for range 4 {
		ctx := r.ctx()
		callers = append(callers, async(func() (err error) {
			for err == nil && !stop.Load() {
				err = count(ctx, p, ids.Inc(), 8)
			}
			return err
		}))
	}
	for i := range 30 {
		require.NoError(t, p.SetAddrs(addrs[i%3:][:1]))
		r.awaitReady(p, 1)
	}
	stop.Store(true)
	for _, done := range callers {
		require.NoError(t, await(t, done))
	}
	require.Equal(t, ids.Load(), r.total.Load())
}

func TestPoolFollowsAName(t *testing.T) {
	r := newRig(t, tcpDevice)
	secure := testAuthority().config("any")
	port := netip.MustParseAddrPort(r.listen(Config{TLS: secure}).Addr().String()).Port()
	name := strings.TrimPrefix(memDevice.addr, "mem://") // which the certificates have
	p := r.pool([]string{fmt.Sprintf("TCP://%s:%d/", name, port)}, Config{TLS: secure})
	var answer atomic.Pointer[[]net.IP]
	p.lookUp = func(context.Context, string, string) ([]net.IP, error) {
		if ips := answer.Load(); ips != nil {
			return *ips, nil
		}
		return nil, &net.DNSError{Name: name, Err: "no such host"}
	}
	err := p.Do(r.ctx(), &Call{Proc: procEcho, NoWait: true})
	require.ErrorAs(t, err, new(*net.DNSError))

	answer.Store(&[]net.IP{net.IPv4(127, 0, 0, 1), net.IPv6loopback})
	require.NoError(t, p.Do(r.ctx(), &Call{Proc: procEcho, OnSend: func(server *Peer) error {
		require.Equal(t, name, server.TLS().ServerName)
		return nil
	}}))
	require.Len(t, p.Stats().Servers, 2)
	answer.Store(&[]net.IP{net.IPv4(127, 0, 0, 1)})
	eventually(t, "the address that has gone is dropped", func() bool { return len(p.Stats().Servers) == 1 })

	p.noteLookUp(p.poolAddrs[0], nil, errors.New("the resolver is down"))
	require.Equal(t, []int{1}, r.spread(p, 1))
	require.Zero(t, p.Stats().Reconnects)
}

func TestPoolSaysWhyNoServerIsReady(t *testing.T) {
	r := newRig(t, memDevice)
	r.links.ResumeWindow = 20 * time.Millisecond
	p := r.pool(nil, Config{})
	require.ErrorContains(t, p.Do(r.ctx(), &Call{Proc: procEcho}), "SetAddrs")

	require.NoError(t, p.SetAddrs([]string{r.addr}))
	err := p.Do(r.ctx(), &Call{Proc: procEcho})
	require.ErrorIs(t, err, ErrNotSent)
	require.ErrorContains(t, err, "dial xprt "+r.addr)
	require.Contains(t, p.Stats().Servers[0].LastError, "refused")
	r.listen(Config{})
	r.awaitReady(p, 1)
	require.NoError(t, count(r.ctx(), p, 1, 0))
}

func TestRepeatedSetAddrsDoesNotProlongTheWait(t *testing.T) {
	r := newRig(t, memDevice)
	r.links.ResumeWindow = 200 * time.Millisecond
	p := r.pool([]string{r.addr}, Config{})
	done := async(func() error { return p.Do(context.Background(), &Call{Proc: procEcho}) })
	eventually(t, "the call gives up", func() bool {
		require.NoError(t, p.SetAddrs([]string{r.addr}))
		return len(done) > 0
	})
	require.ErrorIs(t, <-done, errNoServer)
}

func TestPoolLimitsTheWaitForAdmit(t *testing.T) {
	inVirtualTime(t, memDevice, func(t *testing.T, r *rig) {
		r.mux.Admit(func(p *Peer) error {
			<-p.Context().Done()
			return nil
		})
		r.listen(Config{})
		r.links.HandshakeTimeout = 100 * time.Millisecond
		err := r.pool([]string{r.addr}, Config{}).Do(r.ctx(), &Call{Proc: procEcho, NoWait: true})
		require.ErrorIs(t, err, errNoServer)
		require.ErrorContains(t, err, "HandshakeTimeout")
	})
}

func TestStreamOfAPastSessionKeepsNoCallsAway(t *testing.T) {
	r := newRig(t, memDevice)
	held := r.holdStreams()
	p := r.readyPool(r.fleet(2, Config{}), Config{})
	s := must(p.Open(r.ctx(), &Call{Proc: procStream}))
	await(t, held)
	dead := r.busy()
	r.addr = dead.URL()
	require.NoError(t, dead.Close())
	r.awaitReady(p, 1)
	r.listen(Config{})
	r.awaitReady(p, 2)

	require.NoError(t, s.Close())
	eventually(t, "the stream has ended", func() bool {
		servers := p.Stats().Servers
		return servers[0].Streams+servers[1].Streams == 0
	})
	require.ElementsMatch(t, []int{0, 3, 3}, r.spread(p, 6))
}

// Plain ONC RPC has no handshake, so each of these dials succeeds.
func TestPoolBacksOffFromAServerThatHangsUp(t *testing.T) {
	r := newRig(t, tcpDevice)
	ln := must(net.Listen("tcp", "127.0.0.1:0"))
	p, began := r.pool([]string{oncScheme + ln.Addr().String()}, Config{}), time.Now()
	done := async(func() error { return p.Do(r.ctx(), &Call{Proc: procEcho, NoWait: true}) })
	for range 9 {
		require.NoError(t, must(ln.Accept()).Close())
	}
	require.NoError(t, ln.Close())
	require.Greater(t, time.Since(began), 200*minRedial)
	require.Error(t, await(t, done))
}

func TestPoolPassesServersThatRejectIt(t *testing.T) {
	r := newRig(t, tcpDevice)
	r.links.ResumeWindow = 2 * waitLimit
	secure := Config{TLS: testAuthority().config("any")}
	good := r.fleet(1, secure)
	r.addr = tcpDevice.addr
	bad := r.fleet(1, Config{TLS: newAuthority().config("stranger")})
	r.addr = tcpDevice.addr
	r.mux.Admit(func(*Peer) error { return errors.New("not you") })
	bad = append(bad, r.fleet(1, secure)...)

	p := r.pool(bad, secure)
	err := p.Do(r.ctx(), &Call{Proc: procEcho})
	require.ErrorIs(t, err, ErrNotSent)
	require.ErrorIs(t, err, transport.ErrRefused)
	require.ErrorContains(t, err, "not you")
	require.ErrorContains(t, err, "CN=stranger")
	require.NoError(t, p.SetAddrs(append(bad, good...)))
	require.Equal(t, []int{6, 0, 0}, r.spread(p, 6))
}

func TestPoolWaitsBehindAProxyThatHangsUp(t *testing.T) {
	r := newRig(t, tcpDevice)
	backend := atomic.NewString("127.0.0.1:0")
	p := r.pool([]string{"tcp://" + balance(t, backend)}, Config{})
	done := async(func() error { return count(r.ctx(), p, 1, 0) })
	eventually(t, "a dial has failed", func() bool {
		servers := p.Stats().Servers
		return len(servers) > 0 && servers[0].LastError != ""
	})
	backend.Store(r.listen(Config{}).Addr().String())
	require.NoError(t, await(t, done))
}

func TestPoolSpreadsStreams(t *testing.T) {
	r := newRig(t, memDevice)
	r.holdStreams()
	addrs := r.fleet(2, Config{MaxStreams: 3})
	r.addr = memDevice.addr
	p := r.readyPool(append(addrs, r.listen(Config{MaxStreams: 1}).URL()), Config{})
	var seen atomic.Int64
	p.Use(func(ctx context.Context, call *Call, next Invoker) error {
		seen.Inc()
		return next(ctx, call)
	})
	for range 7 {
		_, err := p.Open(r.ctx(), &Call{Proc: procStream})
		require.NoError(t, err)
	}
	_, err := p.Open(r.ctx(), &Call{Proc: procStream})
	require.ErrorIs(t, err, ErrTooManyStreams)
	require.ErrorIs(t, err, ErrNotSent)
	require.EqualValues(t, 8, seen.Load())
	require.Equal(t, 3, p.Stats().Servers[0].Streams)

	chosen := make(map[*Peer]int)
	for range 6 {
		require.NoError(t, p.Do(r.ctx(), &Call{Proc: procEcho, OnSend: func(server *Peer) error {
			chosen[server]++
			return nil
		}}))
	}
	require.Len(t, chosen, 3, "streams keep no call away")
}

func TestOnSendCanStopACall(t *testing.T) {
	r := newRig(t, memDevice)
	c, stop := r.start(), errors.New("stop")
	for _, caller := range []Caller{c, r.pool([]string{r.addr}, Config{})} {
		call := Call{Proc: procEcho, OnSend: func(*Peer) error { return stop }}
		_, opened := caller.Open(r.ctx(), &call)
		for _, err := range []error{opened, caller.Do(r.ctx(), &call)} {
			require.ErrorIs(t, err, stop)
			require.ErrorIs(t, err, ErrNotSent)
		}
	}
	require.Zero(t, r.server.Stats().Calls)
}

func TestNewPoolChecksItsArguments(t *testing.T) {
	for addr, want := range map[string]string{
		"": "missing port", "host": "missing port", "onc://host": "missing port", "host:0": "invalid port", "host:70x": "invalid port",
		"host:70000": "invalid port", "a:1,b:2": "a list", "http://host:1": "unknown scheme", "host:1?x=y": "unknown option",
	} {
		_, err := NewPool([]string{"good:1", addr}, nil)
		require.ErrorContains(t, err, want, addr)
	}
	_, err := NewPool(nil, &Config{Transport: &transport.Config{Alternates: []string{"host:1"}}})
	require.ErrorContains(t, err, "Alternates")
}
