package rpc

import (
	"bytes"
	"net"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/verbstest"
)

// A cable is a path to the rig's server that can go silent. It then holds back what it is given, the end of
// a connection too, and delivers that late.
type cable struct {
	url     string
	flowing sync.RWMutex
	mend    func()
}

func (r *rig) newCable() *cable {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(r.t, err)
	c, to := &cable{url: "tcp://" + ln.Addr().String(), mend: func() {}}, r.server.Addr().String()
	var carriers sync.WaitGroup
	carriers.Go(func() {
		for {
			front, err := ln.Accept()
			if err != nil {
				return
			}
			back, err := net.Dial("tcp", to)
			if err != nil {
				_ = front.Close()
				continue
			}
			carriers.Go(func() { c.carry(front, back) })
			carriers.Go(func() { c.carry(back, front) })
		}
	})
	r.t.Cleanup(func() {
		c.mend()
		_ = ln.Close()
		_ = r.server.Close()
		carriers.Wait()
	})
	return c
}

func (c *cable) carry(to, from net.Conn) {
	defer to.Close()
	buf := make([]byte, 64<<10)
	for err := error(nil); err == nil; {
		var n int
		n, err = from.Read(buf)
		c.flowing.RLock()
		c.flowing.RUnlock() //nolint:staticcheck // it only waits
		if _, failed := to.Write(buf[:n]); failed != nil {
			_ = from.Close()
		}
	}
}

func (c *cable) silence() {
	c.flowing.Lock()
	c.mend = sync.OnceFunc(c.flowing.Unlock)
}

func softwareOnly(t testing.TB) {
	if onRDMA() {
		t.Skip("it does not use the device")
	}
}

// A cabled is a client with two paths, which serves callbacks.
type cabled struct {
	*Client
	peer   *Peer
	cables [2]*cable
}

// startCabled turns keepalives off, so that only the watch for silence can end a stall.
func (r *rig) startCabled(cfg Config) cabled {
	softwareOnly(r.t)
	r.links.KeepAlive = -1
	peers := r.notePeers()
	r.listen(cfg)
	cables := [2]*cable{r.newCable(), r.newCable()}
	r.addr, r.links.Alternates, cfg.Callbacks = cables[0].url, []string{cables[1].url}, &r.mux
	c := r.dial(cfg)
	return cabled{Client: c, peer: await(r.t, peers), cables: cables}
}

func (c cabled) path(i int) (stats transport.PathStats) {
	paths := c.Paths()
	if i := slices.IndexFunc(paths, func(p transport.PathStats) bool { return p.Path == c.cables[i].url }); i >= 0 {
		stats = paths[i]
	}
	return stats
}

func cableDevices() []device { return []device{tcpDevice, {overSRQ, tcpDevice.make, tcpDevice.addr}} }

func awaitStandby(t *testing.T, c *Client) {
	t.Helper()
	eventually(t, "there is a standby", func() bool {
		return slices.ContainsFunc(c.Paths(), func(p transport.PathStats) bool { return p.Standby })
	})
}

func TestASilentPathIsLeft(t *testing.T) {
	for _, standby := range []bool{false, true} {
		each(t, cableDevices(), func(t *testing.T, r *rig) {
			r.links.Standby = standby
			c := r.startCabled(Config{})
			c.cables[0].silence()
			require.NoError(t, count(r.ctx(), c, 2, 20000))
			c.cables[0].mend() // what arrives late changes nothing
			require.NoError(t, count(r.ctx(), c, 3, 0))
			require.NoError(t, c.Close())
			require.EqualValues(t, 2, r.total.Load())
			require.Greater(t, c.path(1).BytesReceived, uint64(20000))
		})
	}
}

func TestACallbackRaisesTheAlarm(t *testing.T) {
	r := newRig(t, tcpDevice)
	r.links.Standby = true
	c := r.startCabled(Config{})
	eventually(t, "each cable has its link", func() bool { return c.path(0).Active == 1 && c.path(1).Standby })
	c.cables[0].silence()
	require.NoError(t, count(r.ctx(), c.peer, 1, 100))
	require.Equal(t, 1, r.ran(1))
}

// Without RNR retries, a message that finds no receive fails its link.
func TestTheStandbyTakesOverWithinItsReceives(t *testing.T) {
	each(t, []device{devices()[0], srqDevice()}, func(t *testing.T, r *rig) {
		r.links.Standby, r.links.RNRRetries = true, scaled(-1, 0)
		c, peer := r.startWithCallbacks(Config{Credits: 4})
		for round := range uint32(scaled(20, 2)) {
			awaitStandby(t, c)
			c.Reconnect()
			var calls []<-chan error
			for i, to := range []doer{c, c, c, c, peer, peer} {
				calls = append(calls, async(func() error { return count(r.ctx(), to, 6*round+uint32(i), 100) }))
			}
			for _, done := range calls {
				require.NoError(t, await(t, done))
			}
			require.Equal(t, 6*(round+1), r.total.Load())
		}
		for _, p := range c.Paths() {
			require.NotContains(t, p.LastError, verbs.StatusRNRExceeded.String())
		}
	})
}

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
