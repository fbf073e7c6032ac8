package transport_test

import (
	"errors"
	"fmt"
	"io"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs/soft"
	"github.com/goxprt/xprt/verbs/verbstest"
)

// twoPaths is a listener that two shaped paths lead to, in virtual time. Both start out fast.
type twoPaths struct {
	*testing.T
	first, second *verbstest.Path
	cfg           transport.Config
	ln            *transport.Listener
}

func onTwoPaths(t *testing.T, name string, test func(*twoPaths)) {
	t.Run(name, func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			device := verbstest.Inject(soft.NewMem(soft.Personality{}))
			p := &twoPaths{T: t, first: device.Path("first", "server"), second: device.Path("second", "server")}
			p.first.Shape(1e9, 10*time.Microsecond)
			p.second.Shape(1e9, 10*time.Microsecond)
			p.cfg = transport.Config{Provider: device, Polling: transport.PollEvents}
			var err error
			p.ln, err = transport.Listen("mem://server", &p.cfg)
			require.NoError(t, err)
			defer time.Sleep(time.Minute)
			defer p.ln.Close()
			t.Cleanup(func() { time.Sleep(time.Minute) })
			p.cfg.Alternates = []string{"mem://second"}
			test(p)
		})
	})
}

// pair returns a Conn's ends once any standby is there. With down set, the listener's is the first.
func (p *twoPaths) pair(down bool) (from, to, client *transport.Conn) {
	client, err := transport.Dial(p.Context(), "mem://first", &p.cfg)
	require.NoError(p, err)
	accepted, err := p.ln.Accept()
	require.NoError(p, err)
	server := accepted.(*transport.Conn)
	p.Cleanup(func() { _ = errors.Join(client.Abort(), server.Abort()) })
	time.Sleep(3 * time.Second)
	if down {
		return server, client, client
	}
	return client, server, client
}

func transfer(from, to *transport.Conn, size int64) task {
	sending := start(func() error { return writeError(from, make([]byte, size)) })
	return start(func() error {
		_, err := io.CopyN(io.Discard, to, size)
		return errors.Join(err, <-sending)
	})
}

func TestASlowPathIsNotLeft(t *testing.T) {
	for name, settings := range map[string]func(*transport.Config){
		"a standby on it":     func(c *transport.Config) { c.Standby, c.Alternates = true, nil },
		"a standby elsewhere": func(c *transport.Config) { c.Standby = true },
		"another path":        func(*transport.Config) {},
	} {
		for _, c := range []struct {
			rate  int64
			delay time.Duration
			conns int
			size  int64
		}{
			{1e5, 10 * time.Microsecond, 1, 512 << 10},
			{1e6, time.Millisecond, 1, 3 << 20},
			{1e6, 100 * time.Millisecond, 1, 64 << 10},
			{1e6, 10 * time.Microsecond, 8, 128 << 10},
		} {
			for _, down := range []bool{false, true} {
				onTwoPaths(t, fmt.Sprint(name, c, down), func(p *twoPaths) {
					settings(&p.cfg)
					p.first.Shape(c.rate, c.delay)
					var ends [][3]*transport.Conn
					for range c.conns {
						from, to, client := p.pair(down)
						ends = append(ends, [3]*transport.Conn{from, to, client})
					}
					began := time.Now()
					var transfers []task
					for _, e := range ends {
						transfers = append(transfers, transfer(e[0], e[1], c.size))
					}
					for i, e := range ends {
						require.NoError(p, <-transfers[i])
						assert.Zero(p, e[2].Stats().Reconnects, "a healthy link was left")
					}
					need := time.Duration(int64(c.conns)*c.size*int64(time.Second)/c.rate) + c.delay
					assert.Less(p, time.Since(began), need*5/4)
				})
			}
		}
	}
}

// The pace that was measured is far too hopeful here, so the paths may be left, but not again and again.
func TestPathsThatAreThrottledLaterSettle(t *testing.T) {
	onTwoPaths(t, "", func(p *twoPaths) {
		p.cfg.Standby = true
		from, to, client := p.pair(false)
		p.first.Shape(1e6, 0)
		p.second.Shape(1e6, 0)
		began := time.Now()
		require.NoError(p, <-transfer(from, to, 8e6))
		assert.Less(p, time.Since(began), 10*time.Second)
		assert.LessOrEqual(p, client.Stats().Reconnects, uint64(3))
	})
}

func TestASilentPathIsLeftIn25Milliseconds(t *testing.T) {
	for _, size := range []int64{1, 1 << 20} {
		for _, down := range []bool{false, true} {
			onTwoPaths(t, fmt.Sprint(size, down), func(p *twoPaths) {
				p.cfg.Standby = true
				from, to, _ := p.pair(down)
				require.NoError(p, <-transfer(from, to, size))
				p.first.BlackHole()
				defer p.first.Restore()
				began := time.Now()
				require.NoError(p, <-transfer(from, to, size))
				p.Log(time.Since(began))
				assert.LessOrEqual(p, time.Since(began), 25*time.Millisecond)
			})
		}
	}
}
