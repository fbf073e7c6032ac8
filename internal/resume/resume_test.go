package resume_test

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"
	"golang.org/x/net/dns/dnsmessage"

	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs/soft"
	"github.com/goxprt/xprt/verbs/verbstest"
)

// The tests of package transport cover sessions. These need a made-up network: addresses and
// names that exist only in this process.

// pretendTCP returns a Config whose tcp:// is in memory, so that any address can be listened on.
func pretendTCP(t *testing.T) *transport.Config {
	return &transport.Config{Provider: verbstest.Audited(t, verbstest.Inject(soft.NewMem(soft.Personality{})).Rename("tcp"))}
}

func listen(t *testing.T, addr string, cfg *transport.Config) *transport.Listener {
	ln, err := transport.Listen(addr, cfg)
	require.NoError(t, err)
	t.Cleanup(func() { ln.Close() })
	return ln
}

func dial(t *testing.T, addr string, cfg *transport.Config) *transport.Conn {
	c, err := transport.Dial(t.Context(), addr, cfg)
	require.NoError(t, err)
	t.Cleanup(func() { c.Close() })
	require.NoError(t, c.SetDeadline(time.Now().Add(time.Minute)))
	return c
}

// A zone answers every query for an IPv4 address with 127.0.0.last, or with no such name for 0.
type zone struct{ last, queries atomic.Uint32 }

// silent, as a zone's last, makes it answer nothing.
const silent = 256

func useZone(t *testing.T) *zone {
	z, system := new(zone), net.DefaultResolver
	t.Cleanup(func() { net.DefaultResolver = system })
	net.DefaultResolver = &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		client, server := net.Pipe()
		go z.answer(server)
		return client, nil
	}}
	return z
}

func (z *zone) answer(c net.Conn) {
	defer c.Close()
	var size uint16
	if binary.Read(c, binary.BigEndian, &size) != nil {
		return
	}
	query := make([]byte, size)
	var m dnsmessage.Message
	if _, err := io.ReadFull(c, query); err != nil || m.Unpack(query) != nil {
		return
	}
	if z.queries.Inc(); z.last.Load() == silent {
		_, _ = io.Copy(io.Discard, c)
		return
	}
	m.Response, m.Authoritative = true, true
	if q, last := m.Questions[0], byte(z.last.Load()); last == 0 {
		m.RCode = dnsmessage.RCodeNameError
	} else if q.Type == dnsmessage.TypeA {
		m.Answers = []dnsmessage.Resource{{
			Header: dnsmessage.ResourceHeader{Name: q.Name, Type: q.Type, Class: q.Class},
			Body:   &dnsmessage.AResource{A: [4]byte{127, 0, 0, last}},
		}}
	}
	if reply, err := m.Pack(); err == nil {
		_, _ = c.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(reply))), reply...))
	}
}

func TestServiceNames(t *testing.T) {
	cfg := pretendTCP(t)
	ln := listen(t, "tcp://127.0.0.1:https", cfg)
	assert.Equal(t, "tcp://127.0.0.1:443", ln.URL())
	for _, addr := range []string{"tcp://127.0.0.1:443", "tcp://127.0.0.1:HTTPS", "tcp://:https"} {
		assert.Equal(t, "127.0.0.1:443", dial(t, addr, cfg).RemoteAddr().String())
	}
}

func TestUnknownName(t *testing.T) {
	useZone(t)
	_, err := transport.Dial(t.Context(), "tcp://server.test.:7000", pretendTCP(t))
	var dns *net.DNSError
	require.ErrorAs(t, err, &dns)
	assert.True(t, dns.IsNotFound)
}

func TestEachRedialResolvesTheNameAgain(t *testing.T) {
	z, cfg := useZone(t), pretendTCP(t)
	first := listen(t, "tcp://127.0.0.1:7000", cfg)
	listen(t, "tcp://127.0.0.2:7000", cfg)
	z.last.Store(1)
	client := dial(t, "tcp://server.test.:7000", cfg)
	server, err := first.Accept()
	require.NoError(t, err)
	defer server.Close()

	// If the look-up fails or gets no answer, the address of the last one serves.
	for _, last := range []uint32{0, silent} {
		z.last.Store(last)
		before := z.queries.Load()
		client.Reconnect()
		_, err = client.Write([]byte("x"))
		require.NoError(t, err)
		require.NoError(t, client.Flush(t.Context()))
		assert.Greater(t, z.queries.Load(), before)
	}

	// The name rotates to another server, and the Conn finds its own all the same.
	z.last.Store(2)
	client.Reconnect()
	_, err = client.Write([]byte("x"))
	require.NoError(t, err)
	require.NoError(t, client.Flush(t.Context()))
	assert.Equal(t, "127.0.0.1:7000", client.RemoteAddr().String())
}

func TestARedialFollowsTheNameToAnotherAddressOfItsListener(t *testing.T) {
	z := useZone(t)
	faults := verbstest.Inject(soft.NewTCP(soft.Personality{}))
	ln := listen(t, "tcp://0.0.0.0:0", nil)
	z.last.Store(1)
	client := dial(t, fmt.Sprint("tcp://server.test.:", ln.Addr().(*net.TCPAddr).Port), &transport.Config{Provider: faults})

	z.last.Store(2)
	var connects atomic.Int32
	faults.SetHook(func(c verbstest.Call) error {
		if c.Name == "Endpoint.Connect" && connects.Inc() == 1 {
			return syscall.EHOSTUNREACH
		}
		return nil
	})
	client.Reconnect()
	_, err := client.Write([]byte("x"))
	require.NoError(t, err)
	require.NoError(t, client.Flush(t.Context()))
	assert.Equal(t, "127.0.0.2", client.RemoteAddr().(*net.TCPAddr).IP.String())
}
