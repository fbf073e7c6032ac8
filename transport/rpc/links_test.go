package rpc

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/rawconn"
	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs/verbstest"
)

// linkStorm makes calls and callbacks of all sizes, some of them cut short, until harm has been done so many times.
func linkStorm(t *testing.T, r *rig, c *Client, peer *Peer, times int, harm func(progress func())) {
	var next atomic.Uint32
	var stop atomic.Bool
	var callers sync.WaitGroup
	for _, to := range []doer{c, c, c, c, c, c, peer, peer} {
		callers.Go(func() {
			for !stop.Load() {
				id, limit := next.Inc(), waitLimit
				if id%7 == 0 {
					limit = time.Duration(id%100) * 20 * time.Microsecond
				}
				ctx, cancel := context.WithTimeout(context.Background(), limit)
				err := count(ctx, to, id, []int{0, 100, 5000, 20000, 40000, 100000}[id%6])
				cancel()
				if limit == waitLimit || !errors.Is(err, context.DeadlineExceeded) {
					assert.NoError(t, err)
					assert.Equal(t, 1, r.ran(id))
				}
			}
		})
	}
	func() {
		defer callers.Wait()
		defer stop.Store(true)
		for range times {
			harm(func() {
				goal := next.Load() + 16
				eventually(t, "calls go on", func() bool { return next.Load() >= goal })
			})
		}
	}()
	require.NoError(t, r.server.Shutdown(r.ctx()))
	for id := range next.Load() {
		require.LessOrEqual(t, r.ran(id+1), 1)
	}
}

func connsOf(p *Peer) (conns []*transport.Conn) {
	for _, m := range p.assoc.conns.snapshot().members {
		conns = append(conns, m.Conn)
	}
	return conns
}

// awaitLinks waits until the client can use n connections.
func awaitLinks(t *testing.T, c *Client, n int) {
	t.Helper()
	eventually(t, "all links are up", func() bool {
		server, active := c.current.Load(), 0
		for _, p := range c.Paths() {
			active += p.Active
		}
		return active == n && server != nil && server.assoc.group.Len() == n
	})
}

// linkWires returns the ways in which calls can travel on several Conns.
func linkWires() []device { return []device{devices()[0], tlsDevice()} }

func TestLinksFailOneByOne(t *testing.T) {
	random := rand.New(rand.NewPCG(verbstest.Seed(t), 0))
	all := append(devices(), tlsDevice())
	if !onRDMA() {
		all = append(all, srqDevice())
	}
	each(t, all, func(t *testing.T, r *rig) {
		c, peer := r.startWithCallbacks(Config{Links: 3, Credits: 8})
		linkStorm(t, r, c, peer, scaled(12, 2), func(progress func()) {
			awaitLinks(t, c, 3)
			progress()
			for range 1 + random.IntN(3) {
				conns := connsOf([]*Peer{c.current.Load(), peer}[random.IntN(2)])
				if l := rawconn.Of(conns[random.IntN(len(conns))]).Link(); l != nil {
					l.Fail(verbstest.ErrInjected)
				}
			}
			progress()
		})
	})
}

func TestLinksAreOneClient(t *testing.T) {
	each(t, linkWires(), func(t *testing.T, r *rig) {
		var left atomic.Int32
		r.mux.OnLeave(func(*Peer) { left.Inc() })
		peers, g := r.notePeers(), r.gate(echo)
		r.mux.HandleStream(procHeld, func(ctx context.Context, _ *Request, _ *Stream) error { <-ctx.Done(); return nil })
		r.listen(Config{Credits: 2, MaxStreams: 2})
		c, ctx := r.dial(Config{Links: 3}), r.ctx()
		awaitLinks(t, c, 3)
		stats := r.server.Stats()
		require.Equal(t, []int{1, 0, 0}, []int{stats.Clients, stats.Absent, stats.Handshakes})

		var calls []<-chan error
		for range 3 {
			calls = append(calls, start(ctx, c, &Call{Proc: procTest}))
		}
		eventually(t, "one call waits for a credit", func() bool { return c.Stats().CreditStalls == 1 && len(g.entered) == 2 })
		for _, want := range []error{nil, nil, ErrTooManyStreams} {
			_, err := c.Open(ctx, &Call{Proc: procHeld})
			require.ErrorIs(t, err, want)
		}
		g.open()
		for _, done := range calls {
			require.NoError(t, await(t, done))
		}
		require.NoError(t, c.Close())
		require.NoError(t, r.server.Shutdown(ctx))
		require.Len(t, peers, 1)
		require.EqualValues(t, 1, left.Load())
	})
}

var procHeld = Proc{testProgram, 1, 40}

// holdOnEach starts a call of procTest on each of the client's n idle connections, and returns them by their address.
func holdOnEach(t *testing.T, c *Client, n int, call Call, remotes <-chan net.Addr) map[string]<-chan error {
	awaitLinks(t, c, n)
	calls := make(map[string]<-chan error)
	for range n {
		done := start(t.Context(), c, new(call))
		calls[await(t, remotes).String()] = done
	}
	require.Len(t, calls, n, "each call took a connection that was free")
	return calls
}

// noteRemotes has the address of each call of procTest reported.
func (r *rig) noteRemotes() <-chan net.Addr {
	remotes := make(chan net.Addr, 64)
	r.mux.Use(func(next Handler) Handler {
		return func(ctx context.Context, req *Request, reply *Reply) error {
			if req.Proc == procTest {
				remotes <- req.Remote
			}
			return next(ctx, req, reply)
		}
	})
	return remotes
}

func TestAConnsEndFailsOnlyItsOwnCalls(t *testing.T) {
	for name, idempotent := range map[string]bool{"once": false, "idempotent": true} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, tcpDevice)
			g, remotes := r.gate(echo), r.noteRemotes()
			c, peer := r.startWithCallbacks(Config{Links: 3})
			calls := holdOnEach(t, c, 3, Call{Proc: procTest, Idempotent: idempotent}, remotes)
			first := connsOf(c.current.Load())[0]
			require.NoError(t, first.Abort())
			if lost := first.LocalAddr().String(); !idempotent {
				require.ErrorIs(t, await(t, calls[lost]), ErrOutcomeUnknown)
				delete(calls, lost)
			}
			eventually(t, "both sides let it go", func() bool {
				return !slices.Contains(connsOf(c.current.Load()), first) && peer.Addr().String() != first.LocalAddr().String()
			})
			awaitLinks(t, c, 3)
			g.open()
			for _, done := range calls {
				require.NoError(t, await(t, done))
			}
			require.NoError(t, count(r.ctx(), peer, 1, 100))
			require.Equal(t, 1, r.server.Stats().Clients)
		})
	}
}

// The client has the credit back, while the handler still runs.
func TestACallWaitsForTheHandlerOfALostConn(t *testing.T) {
	r := newRig(t, tcpDevice)
	g, remotes := r.gate(echo), r.noteRemotes()
	c, peer := r.startWithCallbacks(Config{Links: 2, Credits: 1})
	awaitLinks(t, c, 2)
	lost := start(r.ctx(), c, &Call{Proc: procTest})
	remote := await(t, remotes).String()
	for _, conn := range connsOf(c.current.Load()) {
		if conn.LocalAddr().String() == remote {
			require.NoError(t, conn.Abort())
		}
	}
	require.ErrorIs(t, await(t, lost), ErrOutcomeUnknown)
	await(t, await(t, g.entered).Done())

	const size = 10000
	before := r.server.Stats().BytesReceived
	next := async(func() error { return count(r.ctx(), c, 1, size) })
	eventually(t, "the next call has come", func() bool { return r.server.Stats().BytesReceived > before+size })
	require.NoError(t, count(r.ctx(), peer, 2, 0))
	require.Zero(t, r.ran(1), "more handlers ran than the client has credits")
	g.open()
	require.NoError(t, await(t, next))
}

func TestCallsAvoidAConnWithoutALink(t *testing.T) {
	softwareOnly(t)
	eachInVirtualTime(t, linkWires(), func(t *testing.T, r *rig) {
		r.links.ResumeWindow = 2 * waitLimit
		c, peer := r.startWithCallbacks(Config{Links: 2, Credits: 1})
		awaitLinks(t, c, 2)
		r.faults.BlackHoleConnects()
		connsOf(c.current.Load())[0].Reconnect()
		eventually(t, "both sides know", func() bool {
			return rawconn.Of(connsOf(c.current.Load())[0]).Link() == nil && rawconn.Of(connsOf(peer)[0]).Link() == nil
		})
		var calls []<-chan error
		for id := range uint32(8) {
			calls = append(calls, async(func() error { return count(r.ctx(), []doer{c, peer}[id%2], id, int(id)*30000) }))
		}
		for _, done := range calls {
			require.NoError(t, await(t, done))
		}
		require.NoError(t, c.Do(r.ctx(), &Call{Proc: procEcho, NoWait: true}))
		require.Zero(t, r.server.Stats().Absent)

		require.NoError(t, c.Close())
		await(t, peer.Context().Done()) // the goodbye on one Conn is for both
	})
}

func TestUnsentCallsTakeTheFirstConnThatResumes(t *testing.T) {
	softwareOnly(t)
	r := newRig(t, memDevice)
	r.links.ResumeWindow = 2 * waitLimit
	r.listen(Config{})
	c := r.dial(Config{Links: 2})
	awaitLinks(t, c, 2)
	conns := connsOf(c.current.Load())

	// The first Conn's redial is held, and so is the second's until the calls wait.
	held := [2]chan struct{}{make(chan struct{}), make(chan struct{})}
	defer close(held[0])
	var dials atomic.Int32
	r.faults.SetHook(func(call verbstest.Call) error {
		if call.Name == "Provider.Resolve" {
			<-held[min(dials.Inc(), 2)-1]
		}
		return nil
	})
	for i, conn := range conns {
		conn.Reconnect()
		eventually(t, "it redials", func() bool { return dials.Load() > int32(i) })
	}
	var calls []<-chan error
	for id := range uint32(4) {
		calls = append(calls, async(func() error { return count(r.ctx(), c, id, int(id)*50000) }))
	}
	eventually(t, "the calls wait", func() bool { return c.Stats().InFlight == len(calls) })
	close(held[1])
	for _, done := range calls {
		require.NoError(t, await(t, done))
	}
	require.False(t, conns[0].Stats().Connected)
}

func TestShutdownCoversAllLinks(t *testing.T) {
	r := newRig(t, tcpDevice)
	g, remotes := r.gate(func(ctx context.Context, req *Request, _ *Reply) error {
		for id := range uint32(8) { // they take any connection, and also one whose own call is over
			if err := count(ctx, req.Peer, id, 100); err != nil {
				return err
			}
		}
		return nil
	}), r.noteRemotes()
	c, _ := r.startWithCallbacks(Config{Links: 3})
	calls, server := holdOnEach(t, c, 3, Call{Proc: procTest}, remotes), c.current.Load()
	stopped := async(func() error { return r.server.Shutdown(r.ctx()) })
	eventually(t, "the client is told", func() bool { return c.current.Load() == nil })
	later := async(func() error { return count(r.ctx(), c, 100, 0) })
	g.open()
	for _, done := range calls {
		require.NoError(t, await(t, done))
	}
	require.NoError(t, await(t, stopped))
	await(t, server.Context().Done())
	require.Zero(t, r.ran(100))
	r.listen(Config{})
	require.NoError(t, await(t, later))
	awaitLinks(t, c, 3)
}

func TestAConnJoinsOnlyWithTheSecret(t *testing.T) {
	r := newRig(t, devices()[0])
	c, peer := r.startWithCallbacks(Config{})
	joins := func(secret codec.Secret) bool {
		conn, err := rawconn.Dial(r.ctx(), r.addr, c.cfg.links, c.cfg.linkService(nil))
		require.NoError(t, err)
		t.Cleanup(func() { abort(conn) })
		call := codec.CallHeader{
			RPCVersion: codec.RPCVersion, Program: codec.ExtensionProgram, Version: codec.ExtensionVersion, Procedure: codec.ProcGreeting,
		}
		record := codec.Greeting{Version: codec.CallsVersion, Credits: 1, MaxPayload: 1, Secret: secret}.Append(call.Append(nil))
		_, err = conn.Write(append(codec.AppendMark(nil, len(record)), record...))
		require.NoError(t, err)
		reply := new(codec.ReplyHeader).Append(codec.AppendMark(nil, 0))
		record = codec.Greeting{}.Append(reply)
		_, err = io.ReadFull(conn, record)
		require.NoError(t, err)
		return must(codec.ParseGreeting(record[len(reply):])).Flags&codec.GreetingClosing == 0
	}
	wrong := peer.secret
	wrong[len(wrong)-1] ^= 1
	require.False(t, joins(wrong), "a connection joined with another secret")
	for range scaled(codec.MaxLinks-1, 1) {
		require.True(t, joins(peer.secret))
	}
	if !onRDMA() {
		require.False(t, joins(peer.secret), "a client has too many connections")
	}
	for id := range uint32(8) { // none takes a connection that has not spoken
		require.NoError(t, count(r.ctx(), peer, id, 0))
	}
	require.Equal(t, 1, r.server.Stats().Clients)
}

func TestAConnJoinsOnlyWithTheCertificate(t *testing.T) {
	r := newRig(t, tlsDevice())
	peers := r.notePeers()
	r.listen(Config{})
	secure, other := testAuthority().config("alice"), testAuthority().issue("bob")
	var handshakes atomic.Int32
	var honest atomic.Bool
	secure.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
		if handshakes.Inc() == 1 || honest.Load() {
			return &secure.Certificates[0], nil
		}
		return &other, nil
	}
	c := r.dial(Config{Links: 2, TLS: secure})
	group := await(t, peers).assoc.group
	eventually(t, "the server decides", func() bool { return r.server.Stats().Refused > 0 || group.Len() > 1 })
	require.Equal(t, 1, group.Len(), "a connection joined with another certificate")
	honest.Store(true)
	awaitLinks(t, c, 2)
}

func TestLinksAllGoToOneServer(t *testing.T) {
	r := newRig(t, tcpDevice)
	other := r.listen(Config{})
	r.addr, r.links.Alternates = tcpDevice.addr, []string{other.URL()}
	r.listen(Config{})
	awaitLinks(t, r.dial(Config{Links: 2}), 2)
	// The alternate wins if the first dial is slow.
	require.ElementsMatch(t, []int{1, 0}, []int{r.server.Stats().Clients, other.Stats().Clients})
}

// So they take none of the room that is kept for resumes.
func TestFurtherLinksAreNewcomers(t *testing.T) {
	r := newRig(t, devices()[0])
	r.links.MaxConns = 2
	r.listen(Config{})
	c := r.dial(Config{Links: 3})
	eventually(t, "the third is refused", func() bool { return r.server.Stats().Refused > 0 })
	awaitLinks(t, c, 2)
	c.Reconnect()
	require.NoError(t, count(r.ctx(), c, 1, 0))
	awaitLinks(t, c, 2)
}

func TestAddressesFollowTheLink(t *testing.T) {
	r := newRig(t, tcpDevice)
	remotes := r.noteRemotes()
	r.mux.Handle(procTest, echo)
	c, peer := r.startWithCallbacks(Config{TLS: testAuthority().config("either")})
	conn := connsOf(c.current.Load())[0]
	for reconnects := range uint64(2) {
		eventually(t, "it has its link", func() bool { return c.Stats().Reconnects == reconnects })
		require.NoError(t, c.Do(r.ctx(), &Call{Proc: procTest}))
		require.Equal(t, conn.LocalAddr().String(), await(t, remotes).String())
		require.Equal(t, conn.LocalAddr().String(), peer.Addr().String())
		c.Reconnect()
	}
}

// The server hears nothing of a silent link's end, and gets what was on it after the move. Each Conn returns to its path.
func TestLinksFallSilent(t *testing.T) {
	random := rand.New(rand.NewPCG(verbstest.Seed(t), 0))
	each(t, cableDevices(), func(t *testing.T, r *rig) {
		c := r.startCabled(Config{Links: 2, Credits: 8})
		linkStorm(t, r, c.Client, c.peer, 2, func(progress func()) {
			eventually(t, "each cable has a link", func() bool { return c.path(0).Active == 1 && c.path(1).Active == 1 })
			progress()
			i := random.IntN(2)
			c.cables[i].Silence()
			defer c.cables[i].Mend()
			eventually(t, "the link is left", func() bool { return c.path(i).Active == 0 })
			progress()
		})
	})
}

func TestACallMovesToAnotherLinkWhileItRuns(t *testing.T) {
	r := newRig(t, tcpDevice)
	g := r.gate(echo)
	c := r.startCabled(Config{Links: 2})
	eventually(t, "each cable has a link", func() bool { return c.path(0).Active == 1 && c.path(1).Active == 1 })
	ctx, cancel := context.WithCancel(r.ctx())
	var calls []<-chan error
	var handlers []context.Context
	for range 4 {
		calls = append(calls, start(ctx, c.Client, &Call{Proc: procTest}))
		handlers = append(handlers, await(t, g.entered))
	}
	c.cables[0].Silence()
	eventually(t, "the link is left", func() bool {
		require.NoError(t, c.Do(ctx, &Call{Proc: procEcho})) // in case a false alarm has left nothing owed on it
		return c.path(0).Active == 0
	})
	cancel()
	for i, done := range calls {
		require.ErrorIs(t, await(t, done), context.Canceled)
		await(t, handlers[i].Done())
	}
	g.open()
	require.NoError(t, r.server.Shutdown(r.ctx()))
	require.Empty(t, g.entered, "none ran again")
}

func TestLinksNeedDial(t *testing.T) {
	softwareOnly(t)
	each(t, []device{connDevice(), streamDevice}, func(t *testing.T, r *rig) {
		r.listen(Config{})
		c := r.dial(Config{Links: 2})
		require.NoError(t, count(r.ctx(), c, 1, 0))
		require.Equal(t, 1, c.current.Load().assoc.group.Len())
	})
	_, err := Dial(t.Context(), "mem://none", &Config{Links: 17})
	require.ErrorContains(t, err, "invalid Config.Links 17: use 1 to 16")
}
