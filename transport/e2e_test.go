//go:build e2e

package transport_test

import (
	"net/netip"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/transport"
)

func run(t *testing.T, command string) string {
	t.Helper()
	words := strings.Fields(command)
	out, err := exec.CommandContext(limited(t), words[0], words[1:]...).CombinedOutput()
	require.NoError(t, err, "%s: %s", command, out)
	return string(out)
}

// lossyPath returns a function that sets the share of RoCE packets that the pair loses, both ways.
// TCP passes.
func lossyPath(t *testing.T) (lose func(share string)) {
	for _, dev := range []string{"va", "vb"} {
		run(t, "tc qdisc add dev "+dev+" root handle 1: prio bands 4")
		run(t, "tc qdisc add dev "+dev+" parent 1:4 handle 2: netem")
		run(t, "tc filter add dev "+dev+" parent 1: protocol ip u32 match ip protocol 17 0xff match ip dport 4791 0xffff flowid 1:4")
	}
	t.Cleanup(func() {
		assert.Regexp(t, `dropped [1-9]`, run(t, "tc -s qdisc show"), "the traffic took another path")
	})
	return func(share string) {
		run(t, "tc qdisc change dev va parent 1:4 handle 2: netem loss "+share)
		run(t, "tc qdisc change dev vb parent 1:4 handle 2: netem loss "+share)
	}
}

// TestBetweenTwoDevices changes the network. scripts/e2e runs each subtest in a process of its own
// in the guest, on a new rxe-pair.
func TestBetweenTwoDevices(t *testing.T) {
	require.True(t, emulated, "run scripts/e2e")
	for _, ip := range []string{"198.51.100.1", "198.51.100.2"} { // librdmacm opens a device once, for good
		ln, err := transport.Listen(rdmaNetwork("", ip).addr, nil)
		require.NoError(t, err)
		require.NoError(t, ln.Close())
	}
	begin := func(t *testing.T, scheme string) (client, server *transport.Conn, tr *traffic) {
		n := rdmaNetwork("pair", "198.51.100.2")
		n.addr = scheme + bare(n.addr)
		r := newRig(t, n)
		r.configure(func(c *transport.Config) {
			c.Window, c.KeepAlive, c.AckTimeout = 128<<10, time.Second, 20*time.Millisecond
		})
		r.client.cfg.Source = netip.MustParseAddr("198.51.100.1")
		t.Cleanup(func() {
			if t.Failed() {
				t.Log(run(t, "rdma resource show qp"), run(t, "ip neighbour"), r.client.seen(), r.server.seen())
			}
		})
		client, server = r.pair()
		movesTo(t, "rdma", client, server)
		tr = startTraffic(t, client, server)
		tr.flows(t)
		return client, server, tr
	}

	t.Run("loss", func(t *testing.T) {
		lose := lossyPath(t)
		client, server, tr := begin(t, "rdma://")
		lose("5%")
		goal := server.Stats().BytesReceived + 1<<20
		eventually(t, "a further MiB arrives", func() bool { return server.Stats().BytesReceived > goal })
		client.Reconnect()
		tr.flows(t)
		tr.finish(t)
	})
	t.Run("cut", func(t *testing.T) {
		lose := lossyPath(t)
		client, server, tr := begin(t, "")
		lose("100%")
		movesTo(t, "tcp", client, server)
		tr.flows(t)
		assert.NotEmpty(t, client.Stats().Fallback)
		lose("0%")
		movesTo(t, "rdma", client, server)
		tr.flows(t)
		tr.finish(t)
	})
	t.Run("mtu", func(t *testing.T) {
		run(t, "ip link set vb mtu 1500")
		n := rdmaNetwork("pair", "198.51.100.2")
		n.addr = bare(n.addr)
		r := newRig(t, n)
		r.configure(func(c *transport.Config) { c.AckTimeout = 20 * time.Millisecond })
		r.client.cfg.Source = netip.MustParseAddr("198.51.100.1")
		client, server := r.pair()
		data := noiseBytes(1, 64<<10)
		write(t, server, data)
		expect(t, client, data)
		eventually(t, "the reason is known", func() bool { return strings.Contains(client.Stats().Fallback, "MTU") })
		assert.Equal(t, "tcp", client.Stats().Provider)
	})
	for device, netdev := range map[string]string{"rxa": "va", "rxb": "vb"} {
		t.Run("delete-"+device, func(t *testing.T) {
			client, server, tr := begin(t, "")
			run(t, "rdma link delete "+device) // returns only once xprt has let go of the device
			movesTo(t, "tcp", client, server)
			tr.flows(t)
			run(t, "rdma link add "+device+" type rxe netdev "+netdev)
			movesTo(t, "rdma", client, server)
			tr.flows(t)
			tr.finish(t)
		})
	}
}
