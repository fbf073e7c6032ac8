package transport_test

import (
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs/verbstest"
)

// narrow starts a path to the rig's listener on which, as with a wrong MTU, the handshake's small
// packets pass and the data's do not.
func (r *rig) narrow() *plainServer {
	return servePlain(r.t, relay(r.ln.Addr(), func() plan { return plan{quota: [2]int64{1500, 1500}} }, new([proxyFaults]atomic.Int32)))
}

func TestPathThatCarriesNoDataIsLeft(t *testing.T) {
	bothWays(t, bothPools([]network{onTCP}), func(t *testing.T, r *rig, pair func() (a, b *transport.Conn)) {
		r.listen()
		r.url, r.client.cfg.Alternates = r.narrow().url(), []string{r.narrow().url(), r.ln.URL()}
		a, b := pair()
		data := noiseBytes(1, 100<<10)
		write(t, b, []byte("small")) // progress in one direction must not hide the other
		write(t, a, data)
		expect(t, b, data)
		expect(t, a, []byte("small"))
		assert.Contains(t, []string{a.RemoteAddr().String(), b.RemoteAddr().String()}, r.ln.Addr().String())
	})
}

func TestOnlyPathCarriesNoData(t *testing.T) {
	for _, sender := range []string{"dialer", "listener"} {
		t.Run(sender, func(t *testing.T) {
			r := newRig(t, onTCP)
			r.configure(func(c *transport.Config) { c.ResumeWindow = sized(time.Second, 3*time.Second) })
			r.listen()
			r.url = r.narrow().url()
			client, server := r.pair()
			write(t, map[string]*transport.Conn{"dialer": client, "listener": server}[sender], noiseBytes(1, 100<<10))
			err := readError(client)
			failsWith(t, err, transport.ErrResumeExpired)
			assert.ErrorContains(t, err, "MTU")
		})
	}
}

// RDMA comes up beside a working TCP link. It connects, and then carries nothing in one direction.
func TestProbeCostsNoWorkingLink(t *testing.T) {
	for _, mute := range []string{"dialer", "listener"} {
		t.Run(mute, func(t *testing.T) {
			r := newRig(t, dual)
			r.client.RemoveDevice()
			client, server := r.pair()
			var sends atomic.Int32
			r.side(mute).SetHook(func(c verbstest.Call) error {
				if c.Name == "QP.PostSend" && len(c.Sends[0].Buf) > 0 {
					sends.Inc()
					return errors.New("lost")
				}
				return nil
			})
			r.client.RestoreDevice()
			eventually(t, "RDMA has been tried twice", func() bool { return sends.Load() >= 2 })
			works(t, client, server)
			assert.Zero(t, client.Stats().Reconnects)
			assert.Contains(t, client.Stats().Fallback, "MTU")

			r.side(mute).SetHook(nil)
			movesTo(t, "rdma", client, server)
			data := noiseBytes(1, 900<<10) // more frames than credits, of which the probe has used one
			write(t, client, data)
			write(t, server, data)
			expect(t, server, data)
			expect(t, client, data)
		})
	}
}

func TestProbeIsAnsweredOnce(t *testing.T) {
	each(t, bothPools(providers()), func(t *testing.T, r *rig) {
		r.server.cfg.ResumeWindow = time.Millisecond
		client, server := r.pair()
		data := noiseBytes(1, 200<<10) // so that the listener's large buffers have held something
		write(t, server, data)
		expect(t, client, data)

		p := r.connected()
		p.send(make([]byte, 1<<10))
		want := make([]byte, peerSize)
		require.Equal(t, want, p.receive(), "the answer is of full size, and holds no data")
		require.Equal(t, codec.Accepted, p.commit(firstCommit(1)).Verdict)
		p.close()

		p = r.connected()
		p.send(make([]byte, 1<<10))
		p.receive()
		p.send(make([]byte, 1<<10))
		p.awaitHangUp()
	})
}
