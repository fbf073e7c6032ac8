package transport_test

import (
	"errors"
	"io"
	"net"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/transport"
)

func TestShortConnsReuseBuffers(t *testing.T) {
	r := newRig(t, onMem)
	r.pair() // keeps the dialers' resources
	registered := func() int64 { return r.client.audit.Stats().Made.MRs + r.server.audit.Stats().Made.MRs }
	const conns = 40
	before := registered()
	for range conns {
		client, server := r.pair()
		require.NoError(t, errors.Join(client.Close(), server.Close()))
	}
	require.Less(t, registered()-before, int64(conns), "each side frees its spares only once a second")
}

// BenchmarkShortConn dials, makes one request and closes, beside plain TCP. In "alone" the process has no other
// Conn, so each dial also makes the resources that its dialers share.
func BenchmarkShortConn(b *testing.B) {
	b.Run("tcp", func(b *testing.B) {
		ln, err := net.Listen("tcp", "127.0.0.1:0")
		require.NoError(b, err)
		shortConns(b, ln, false, func() (net.Conn, error) { return net.Dial("tcp", ln.Addr().String()) })
	})
	for _, name := range []string{"xprt", "xprt alone"} {
		b.Run(name, func(b *testing.B) {
			ln, err := transport.Listen("tcp://127.0.0.1:0", nil)
			require.NoError(b, err)
			shortConns(b, ln, name == "xprt", func() (net.Conn, error) { return transport.Dial(b.Context(), ln.URL(), nil) })
		})
	}
}

func shortConns(b *testing.B, ln net.Listener, keepOne bool, dial func() (net.Conn, error)) {
	var servers sync.WaitGroup
	defer servers.Wait()
	defer ln.Close()
	servers.Go(func() {
		for {
			c, err := ln.Accept()
			if err != nil {
				return
			}
			servers.Go(func() {
				defer c.Close()
				buf := make([]byte, 64)
				for n, err := c.Read(buf); err == nil; n, err = c.Read(buf) {
					_, _ = c.Write(buf[:n]) // the client would miss it
				}
			})
		}
	})
	if keepOne {
		c, err := dial()
		require.NoError(b, err)
		defer c.Close()
	}
	buf := make([]byte, 64)
	b.ReportAllocs()
	for b.Loop() {
		c, err := dial()
		require.NoError(b, err)
		_, err = c.Write(buf)
		require.NoError(b, err)
		_, err = io.ReadFull(c, buf)
		require.NoError(b, err)
		require.NoError(b, c.Close())
	}
}
