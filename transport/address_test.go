package transport_test

import (
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/nettest"

	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs"
)

// refusingURL returns a port that the test holds and that nothing listens on.
func refusingURL(t testing.TB) string {
	c, err := net.Dial("tcp", servePlain(t, func(net.Conn) {}).Addr().String())
	require.NoError(t, err)
	t.Cleanup(func() { c.Close() })
	return "tcp://" + c.LocalAddr().String()
}

// builtIn returns a rig with nil-like Configs, which use the providers that users get.
func builtIn(t testing.TB, addr string) *rig {
	n := onMem
	n.name = "built-in"
	r := newRig(t, n)
	r.addr, r.client.cfg, r.server.cfg = addr, transport.Config{}, transport.Config{}
	return r
}

func TestAddressesAsPeopleTypeThem(t *testing.T) {
	cases := [][2]string{ // what is listened on, and what is dialed
		{":0", "URL"}, {":0", ":PORT"}, {":0", "localhost:PORT"}, {"0.0.0.0:0", "URL"}, {"localhost:0", "URL"},
		{"localhost:", "localhost:PORT"}, {"127.0.0.1:0", "tcp://127.0.0.1:PORT"}, {"TCP://127.0.0.1:0", "Tcp://localhost:PORT/"},
		{"tcp://:0", " 127.0.0.1:PORT\n"}, {"127.0.0.1:0", "[::ffff:127.0.0.1]:PORT"}, {"MEM://Any name:/", "mem://Any name:/"},
	}
	if nettest.SupportsIPv6() {
		cases = append(cases, [2]string{"[::1]:0", "[::1]:PORT"}, [2]string{":0", "[::1]:PORT"}, [2]string{"tcp://[::1]:0", "URL"})
	}
	for _, c := range cases {
		t.Run(c[0]+" from "+c[1], func(t *testing.T) {
			r := builtIn(t, c[0])
			ln := r.listen()
			_, port, _ := net.SplitHostPort(ln.Addr().String())
			assert.NotContains(t, ln.Addr().String(), "://")
			r.url = strings.NewReplacer("URL", ln.URL(), "PORT", port).Replace(c[1])
			client, server := r.pair()
			client.Reconnect()
			works(t, client, server)
			if strings.HasPrefix(r.url, "mem") {
				return
			}
			require.IsType(t, &net.TCPAddr{}, client.RemoteAddr())
			require.IsType(t, &net.TCPAddr{}, server.RemoteAddr())
			assert.Equal(t, port, strconv.Itoa(client.RemoteAddr().(*net.TCPAddr).Port))
		})
	}
}

func TestPlainAddressSaysWhichProvider(t *testing.T) {
	for ip, provider := range map[string]string{"127.0.0.1": "tcp", rdmaIP: "rdma", rdmaIP6: "rdma"} {
		if ip == "" {
			continue
		}
		t.Run(ip, func(t *testing.T) {
			r := builtIn(t, net.JoinHostPort(ip, "0"))
			client, server := r.pair()
			if provider == "rdma" && onIWARP {
				provider = "tcp"
				assert.Contains(t, r.ln.Stats().Fallback, "iWARP")
			}
			movesTo(t, provider, client, server)
			assert.Equal(t, provider == "tcp", client.Stats().Fallback != "", "the fallback is %q", client.Stats().Fallback)
			works(t, client, server)
		})
	}
}

func TestMalformedAddresses(t *testing.T) {
	checkLeaks(t)
	for addr, cause := range map[string]string{
		"": "missing port", "localhost": "missing port", "7000": "missing port", "tcp://": "missing port",
		"::1:7000": "too many colons", "[::1:7000": "missing ']'", "mem://": "missing name",
		"udp://localhost:7000": `unknown scheme "udp"`, "://localhost:7000": "unknown scheme",
		"127.0.0.1:70000": "invalid port", "127.0.0.1:-1": "invalid port", "127.0.0.1:no-such-service": "unknown port",
	} {
		_, err := transport.Listen(addr, nil)
		assert.IsType(t, &net.OpError{}, err, addr)
		assert.ErrorContains(t, err, cause, addr)
		_, err = transport.Dial(limited(t), addr, nil)
		assert.IsType(t, &net.OpError{}, err, addr)
		assert.ErrorContains(t, err, cause, addr)
	}
	_, err := transport.Dial(limited(t), "127.0.0.1:0", nil)
	assert.ErrorContains(t, err, "port 0")
	_, err = transport.Dial(limited(t), "mem://a", &transport.Config{Alternates: []string{"b"}})
	assert.ErrorContains(t, err, "missing port")
}

func TestRefusedConnection(t *testing.T) {
	checkLeaks(t)
	url := refusingURL(t)
	for _, addr := range []string{url, bare(url), "mem://nobody"} {
		_, err := transport.Dial(limited(t), addr, nil)
		failsWith(t, err, syscall.ECONNREFUSED)
		assert.ErrorContains(t, err, addr)
		assert.NotContains(t, err.Error(), "RDMA", "that is not why it failed")
	}
	each(t, withDevice(), func(t *testing.T, r *rig) {
		require.NoError(t, r.listen().Close())
		failsWith(t, r.startDial().wait(t), syscall.ECONNREFUSED)
	})
}

func TestAddressInUse(t *testing.T) {
	each(t, append(providers(), dual), func(t *testing.T, r *rig) {
		_, err := transport.Listen(r.listen().URL(), &r.server.cfg)
		failsWith(t, err, syscall.EADDRINUSE)
	})
	t.Run("on RDMA alone", func(t *testing.T) {
		r := newRig(t, dual)
		free := r.listen().Addr().String()
		require.NoError(t, r.ln.Close())
		r.addr = "rdma://" + free
		r.listen()
		_, err := transport.Listen(free, &r.server.cfg)
		failsWith(t, err, syscall.EADDRINUSE)
	})
}

// No RDMA device serves loopback, so this holds with libraries and devices or without.
func TestRDMAIsUnavailable(t *testing.T) {
	r := builtIn(t, "tcp://127.0.0.1:0")
	_, dialErr := transport.Dial(limited(t), "rdma://"+r.listen().Addr().String(), nil)
	_, listenErr := transport.Listen("rdma://127.0.0.1:0", nil)
	for _, err := range []error{dialErr, listenErr} {
		assert.IsType(t, &net.OpError{}, err)
		assert.Regexp(t, verbs.ErrNoDevice.Error()+"|"+verbs.ErrUnsupported.Error(), err)
	}
}

func TestPlainTCPServerIsNotAPeer(t *testing.T) {
	checkLeaks(t)
	web := httptest.NewServer(http.NotFoundHandler())
	defer web.Close()
	addrs := map[string]net.Addr{"HTTP": web.Listener.Addr()}
	for name, handle := range map[string]func(net.Conn){
		"banner": func(c net.Conn) { _, _ = io.WriteString(c, "SSH-2.0-OpenSSH\r\n") },
		"echo":   func(c net.Conn) { _, _ = io.Copy(writerFunc(c.Write), c) },
	} {
		addrs[name] = servePlain(t, handle).Addr()
	}
	for name, addr := range addrs {
		t.Run(name, func(t *testing.T) {
			for _, scheme := range []string{"", "tcp://"} {
				_, err := transport.Dial(limited(t), scheme+addr.String(), nil)
				failsWith(t, err, transport.ErrForeignPeer)
				assert.ErrorContains(t, err, "not an xprt peer")
			}
		})
	}
	t.Run("hangs up", func(t *testing.T) {
		_, err := transport.Dial(limited(t), servePlain(t, func(c net.Conn) { c.Close() }).url(), nil)
		assert.ErrorContains(t, err, "may not be an xprt peer")
	})
	t.Run("silent", func(t *testing.T) {
		_, err := transport.Dial(limited(t), servePlain(t, func(net.Conn) {}).url(), &transport.Config{HandshakeTimeout: moment})
		failsWith(t, err, context.DeadlineExceeded)
	})
}

func TestSourceAddress(t *testing.T) {
	r := newRig(t, onTCP)
	source := netip.MustParseAddr("127.0.0.2")
	if ln, err := net.Listen("tcp", "127.0.0.2:0"); err == nil {
		ln.Close()
	} else {
		source = netip.MustParseAddr("127.0.0.1") // the only loopback address here
	}
	r.client.cfg.Source = source
	client, server := r.pair()
	r.reconnect(0, client, server)
	assert.Equal(t, source.String(), server.RemoteAddr().(*net.TCPAddr).IP.String())
	assert.Equal(t, client.LocalAddr().String(), server.RemoteAddr().String())

	r.client.cfg.Source = netip.IPv6Loopback()
	assert.ErrorContains(t, r.startDial().wait(t), "Config.Source")
}
