package transport_test

import (
	"io"
	"math"
	"math/rand/v2"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"

	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs/verbstest"
)

// A plainServer is a TCP server that runs a function for each connection.
type plainServer struct {
	net.Listener

	mu    sync.Mutex
	deaf  bool
	conns []net.Conn
}

func servePlain(t testing.TB, handle func(net.Conn)) *plainServer {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	s := &plainServer{Listener: ln}
	var handlers sync.WaitGroup
	accepting := start(func() error {
		for {
			c, err := ln.Accept()
			if err != nil {
				return err
			}
			if s.own(c) {
				handlers.Go(func() { handle(c) })
			}
		}
	})
	t.Cleanup(func() {
		ln.Close()
		assert.ErrorIs(t, <-accepting, net.ErrClosed)
		s.refuse()
		handlers.Wait()
	})
	return s
}

func (s *plainServer) own(c net.Conn) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.deaf {
		c.Close()
		return false
	}
	s.conns = append(s.conns, c)
	return true
}

// refuse hangs up on everyone from now on. The port stays taken, so that no other test gets it.
func (s *plainServer) refuse() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range s.conns {
		c.Close()
	}
	s.conns, s.deaf = nil, true
}

func (s *plainServer) url() string { return "tcp://" + s.Addr().String() }

// What a proxy does to a connection once one direction has carried its quota.
const (
	proxyCuts = iota
	proxyResets
	proxyStalls       // for a moment, and then goes on
	proxyDropsDialer  // and the listener hears nothing of it
	proxyDropsServer  // and the dialer hears nothing of it
	proxyHalfCloses   // the direction, and the other works on
	proxySwallowsRest // of the direction, and both stay connected
	proxyFaults
)

// A plan says after how many bytes each direction of a connection meets which fault.
type plan struct {
	quota [2]int64
	fault int
}

// relay returns a proxy's handler. next gives each connection's plan.
func relay(to net.Addr, next func() plan, struck *[proxyFaults]atomic.Int32) func(net.Conn) {
	return func(front net.Conn) {
		defer front.Close()
		back, err := net.Dial("tcp", to.String())
		if err != nil {
			return
		}
		defer back.Close()
		p, ends := next(), [2]*net.TCPConn{front.(*net.TCPConn), back.(*net.TCPConn)}
		var mute atomic.Bool // an end's closing is not passed on
		var wg sync.WaitGroup
		for i, from := range ends {
			wg.Go(func() {
				dst := ends[1-i]
				out := writerFunc(dst.Write) // no splicing, whose pooled pipes would look like a leak
				if _, err := io.CopyN(out, from, p.quota[i]); err == nil {
					struck[p.fault].Inc()
					switch p.fault {
					case proxyResets:
						_, _ = from.SetLinger(0), dst.SetLinger(0)
						from.Close()
					case proxyStalls:
						time.Sleep(5 * time.Millisecond)
						_, _ = io.CopyN(out, from, p.quota[i])
					case proxyDropsDialer, proxyDropsServer:
						mute.Store(true)
						ends[p.fault-proxyDropsDialer].Close()
					case proxyHalfCloses:
						_ = dst.CloseWrite()
						fallthrough
					case proxySwallowsRest:
						_, _ = io.Copy(io.Discard, from)
					}
				}
				if mute.Load() {
					_, _ = io.Copy(io.Discard, from)
					return
				}
				from.Close()
				dst.Close()
			})
		}
		wg.Wait()
	}
}

// forward starts a faultless proxy to the rig's listener.
func (r *rig) forward() *plainServer {
	return servePlain(r.t, relay(r.ln.Addr(), faultless, nil))
}

func faultless() plan { return plan{quota: [2]int64{math.MaxInt64, math.MaxInt64}} }

func TestStreamsSurviveAHostileProxy(t *testing.T) {
	each(t, bothPools([]network{onTCP}), func(t *testing.T, r *rig) {
		r.configure(func(c *transport.Config) {
			c.Window, c.KeepAlive = 64<<10, sized(10*time.Millisecond, 50*time.Millisecond)
		})
		r.configure(func(c *transport.Config) { c.HandshakeTimeout = sized(100*time.Millisecond, 500*time.Millisecond) })
		seed := verbstest.Seed(t)
		var struck [proxyFaults]atomic.Int32
		var hostile atomic.Bool
		var count atomic.Uint64
		next := func() plan {
			n := count.Inc()
			p, random := plan{[2]int64{math.MaxInt64, math.MaxInt64}, int(n % proxyFaults)}, rand.New(rand.NewPCG(seed, n))
			if hostile.Load() { // from within the greeting to well into the stream
				p.quota[random.IntN(2)] = random.Int64N(1 << (7 + random.IntN(13)))
			}
			return p
		}
		// A dial that times out may leave a Conn for Accept, so each has a listener of its own.
		var client *transport.Conn
		eventually(t, "a dial succeeds", func() bool {
			r.url = servePlain(t, relay(r.listen().Addr(), next, &struck)).url()
			client, _ = r.tryDial()
			return client != nil
		})
		server := r.accept()
		hostile.Store(true)
		tr := startTraffic(t, client, server)
		client.Reconnect()
		eventually(t, "every fault has struck", func() bool {
			for i := range struck {
				if struck[i].Load() < sized[int32](4, 1) {
					return false
				}
			}
			return true
		})
		tr.finish(t) // the ends of the streams pass through the faults too
		hostile.Store(false)
		assert.NotZero(t, client.Stats().ReplayedBytes+server.Stats().ReplayedBytes)
	})
}
