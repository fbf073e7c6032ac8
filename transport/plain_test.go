package transport_test

import (
	"bufio"
	"io"
	"net"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"

	"github.com/goxprt/xprt/transport"
)

func (r *rig) dialPlain() *net.TCPConn {
	c, err := net.Dial("tcp", r.ln.Addr().String())
	require.NoError(r.t, err)
	r.t.Cleanup(func() { c.Close() })
	require.NoError(r.t, c.SetDeadline(time.Now().Add(waitLimit)))
	return c.(*net.TCPConn)
}

func (r *rig) acceptPlain() net.Conn {
	c, err := r.ln.Accept()
	require.NoError(r.t, err)
	r.t.Cleanup(func() { c.Close() })
	_, isConn := c.(*transport.Conn)
	require.False(r.t, isConn)
	return c
}

func TestOnePortServesBothKinds(t *testing.T) {
	r := newRig(t, onTCP)
	r.server.cfg.Plain = true
	r.listen()
	for _, first := range []string{"GET / HTTP/1.1\r\n", "x", "XPRT 1", "XPR"} {
		client := r.dialPlain()
		write(t, client, []byte(first))
		require.NoError(t, client.CloseWrite())
		server := r.acceptPlain()
		got, err := io.ReadAll(server)
		require.NoError(t, err)
		assert.Equal(t, first, string(got))
		write(t, server, []byte("back"))
		require.NoError(t, server.(interface{ CloseWrite() error }).CloseWrite())
		expect(t, client, []byte("back"))
		expectEOF(t, client)
	}

	silent := r.dialPlain() // waits for its server to speak
	works(t, r.acceptPlain(), silent)
	assert.EqualValues(t, 5, r.ln.Stats().Plain)
	assert.Zero(t, r.ln.Stats().Conns)

	client, server := r.pair()
	r.reconnect(0, client, server)
	works(t, client, server)
}

func TestHealthChecksAreNoPlainClients(t *testing.T) {
	r := newRig(t, onTCP)
	r.server.cfg.Plain = true
	r.listen()
	for _, linger := range []int{-1, 0} {
		check := r.dialPlain()
		require.NoError(t, check.SetLinger(linger))
		require.NoError(t, check.Close())
		r.acceptPlain()
	}
	reader := r.dialPlain() // looks the same, and is still served
	require.NoError(t, reader.CloseWrite())
	write(t, r.acceptPlain(), []byte("news"))
	expect(t, reader, []byte("news"))
	assert.Zero(t, r.ln.Stats().Plain)
	assert.Zero(t, r.ln.Stats().Refused)
}

func TestPlainClientsThatWaitAreLimited(t *testing.T) {
	r := newRig(t, onTCP)
	r.server.cfg.Plain, r.server.cfg.MaxConns = true, 1
	r.listen()
	waiting := r.dialPlain()
	write(t, waiting, []byte("a"))
	eventually(t, "it waits", func() bool { return r.ln.Stats().Waiting == 1 })
	r.refused("Config.MaxConns")
	late := r.dialPlain()
	write(t, late, []byte("b"))
	require.Error(t, readError(late))
	assert.EqualValues(t, 2, r.ln.Stats().Refused)

	require.NoError(t, r.ln.Close())
	require.Error(t, readError(waiting))
}

func TestPlainNeedsATCPPort(t *testing.T) {
	_, err := transport.Listen("mem://plain", &transport.Config{Plain: true})
	assert.ErrorContains(t, err, "Config.Plain")
}

func TestDialerReachesPlainServers(t *testing.T) {
	// Each of these takes "ping" and answers "PING", and has its own way with anything else.
	for name, offended := range map[string]func(c net.Conn){
		"complains": func(c net.Conn) { _, _ = io.WriteString(c, "HTTP/1.1 400 Bad Request\r\n\r\n") },
		"hangs up":  func(c net.Conn) { c.Close() },
		"is silent": func(net.Conn) {},
	} {
		t.Run(name, func(t *testing.T) {
			checkLeaks(t)
			var greetings atomic.Int32
			s := servePlain(t, func(c net.Conn) {
				if line, _ := bufio.NewReader(c).ReadString('\n'); line == "ping\n" {
					_, _ = io.WriteString(c, "PING\n")
					return
				}
				greetings.Inc()
				offended(c)
			})
			d := &transport.Dialer{Config: &transport.Config{Plain: true}}
			for range 3 {
				c, err := d.DialContext(limited(t), "tcp", s.Addr().String())
				require.NoError(t, err)
				answer, err := lineCaller(c)("ping")
				require.NoError(t, err)
				assert.Equal(t, "PING", answer)
				require.NoError(t, c.Close())
			}
			eventually(t, "it was greeted once", func() bool { return greetings.Load() == 1 })
			assert.Equal(t, transport.DialerStats{Plain: 3}, d.Stats())
		})
	}
}

func TestDialerWithoutPlain(t *testing.T) {
	r := newRig(t, onTCP)
	r.listen()
	d := &transport.Dialer{Config: &r.client.cfg}
	c, err := d.DialContext(limited(t), "tcp4", r.url)
	require.NoError(t, err)
	r.adopt(c.(*transport.Conn))
	works(t, c, r.accept())
	assert.Equal(t, transport.DialerStats{Conns: 1}, d.Stats())

	_, err = d.DialContext(limited(t), "tcp6", r.url)
	assert.ErrorContains(t, err, "no address for the network tcp6")
	_, err = d.DialContext(limited(t), "udp", r.url)
	assert.ErrorContains(t, err, `use "tcp"`)

	plain := servePlain(t, func(c net.Conn) { _, _ = io.WriteString(c, "220 ready\r\n") })
	c, err = d.DialContext(limited(t), "tcp", plain.url())
	failsWith(t, err, transport.ErrForeignPeer)
	assert.True(t, c == nil)
}

// Every mix of old and new processes works while a fleet moves.
func TestFleetInMigration(t *testing.T) {
	checkLeaks(t)
	cfg := &transport.Config{Plain: true}
	moved, err := transport.Listen("127.0.0.1:0", cfg)
	require.NoError(t, err)
	old, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	for _, ln := range []net.Listener{moved, old} {
		server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "hello") })}
		serving := start(func() error { return server.Serve(ln) })
		for _, client := range []*http.Transport{{}, {DialContext: (&transport.Dialer{Config: cfg}).DialContext}} {
			resp, err := (&http.Client{Transport: client}).Get("http://" + ln.Addr().String())
			require.NoError(t, err)
			expect(t, resp.Body, []byte("hello"))
			require.NoError(t, resp.Body.Close())
			client.CloseIdleConnections()
		}
		require.NoError(t, server.Close())
		assert.ErrorIs(t, serving.wait(t), http.ErrServerClosed)
	}
}
