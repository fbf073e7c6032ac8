package soft_test

import (
	"bufio"
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/soft"
)

// plainServer serves one connection.
func plainServer(t *testing.T, serve func(net.Conn)) net.Addr {
	l := must(net.Listen("tcp", loopback))
	var wg sync.WaitGroup
	wg.Go(func() {
		if c, err := l.Accept(); err == nil {
			serve(c)
			_ = c.Close()
		}
	})
	t.Cleanup(func() { _ = l.Close(); wg.Wait() })
	return l.Addr()
}

// says answers the first line, and then waits for the dialer to hang up.
func says(text string) func(net.Conn) {
	return func(c net.Conn) {
		_, _ = bufio.NewReader(c).ReadString('\n')
		_, _ = io.WriteString(c, text)
		_, _ = io.Copy(io.Discard, c)
	}
}

func TestForeignServers(t *testing.T) {
	web := httptest.NewServer(http.NotFoundHandler())
	defer web.Close()
	dial := func(addr net.Addr) error {
		return <-resolve(t, soft.TCP(), addr, endConfig{}).connect(verbs.ConnParams{Data: []byte("\r\n\x00")})
	}
	for name, addr := range map[string]net.Addr{
		"http":     web.Listener.Addr(),
		"echo":     plainServer(t, func(c net.Conn) { _, _ = io.Copy(c, c) }),
		"banner":   plainServer(t, says("SSH-2.0-x\r\n")),
		"one byte": plainServer(t, says("?")),
		"talks on": plainServer(t, says("XPRT/1 accept 00000000\r\n\r\nmore")),
	} {
		require.ErrorIs(t, dial(addr), verbs.ErrForeignPeer, name)
	}
	require.ErrorIs(t, dial(plainServer(t, says("XPRT/2 anything"))), verbs.ErrVersion)

	err := dial(plainServer(t, func(net.Conn) {}))
	require.ErrorContains(t, err, "may not be an xprt peer")
	require.NotErrorIs(t, err, verbs.ErrForeignPeer, "a proxy without its server does the same")
	require.NotErrorIs(t, err, io.EOF)

	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	silent := plainServer(t, func(c net.Conn) {
		_, _ = c.Read(make([]byte, 1))
		cancel()
		_, _ = io.Copy(io.Discard, c)
	})
	_, err = resolve(t, soft.TCP(), silent, endConfig{}).ep.Connect(ctx, verbs.ConnParams{})
	require.ErrorIs(t, err, context.Canceled)
	require.ErrorContains(t, err, "may not be an xprt peer")
}

func TestForeignClients(t *testing.T) {
	l := listen(t, soft.TCP(), verbs.ListenOptions{Timeout: time.Hour})
	for _, text := range []string{"GET / HTTP/1.1\r\n", "\x16", "XPRT/1 accept 00000000\r\n\r\n", "XPRT/1 connect zz\r\n\r\n"} {
		c := dialRaw(t, l)
		c.write([]byte(text))
		require.Empty(t, c.rest(), "%q", text)
	}
	c := dialRaw(t, l)
	c.write([]byte("XPRT/2 connect"))
	require.Equal(t, "XPRT/1 reject 00000000\r\n\r\n", string(c.rest()))
}

func TestStalledHandshakes(t *testing.T) {
	t.Run("holds up no other", func(t *testing.T) {
		l := listen(t, soft.TCP(), verbs.ListenOptions{Timeout: time.Hour})
		stalled := dialRaw(t, l)
		stalled.write([]byte("XPRT/1 conn"))
		done := resolve(t, soft.TCP(), l.Addr(), endConfig{}).connect(verbs.ConnParams{})
		accept(t, l, endConfig{})
		require.NoError(t, <-done)
		require.NoError(t, l.Close())
		stalled.rest()
	})
	t.Run("times out", func(t *testing.T) {
		require.Empty(t, dialRaw(t, listen(t, soft.TCP(), verbs.ListenOptions{Timeout: time.Millisecond})).rest())
	})
	t.Run("counts against the backlog", func(t *testing.T) {
		l := listen(t, soft.TCP(), verbs.ListenOptions{Backlog: 1, Timeout: time.Hour})
		dialRaw(t, l)
		var rejected *verbs.RejectError
		require.ErrorAs(t, <-resolve(t, soft.TCP(), l.Addr(), endConfig{}).connect(verbs.ConnParams{}), &rejected)
	})
}

func TestBacklog(t *testing.T) {
	onAll(t, func(t *testing.T, mk newProvider) {
		p := mk(soft.Personality{PadPrivateData: true})
		l := listen(t, p, verbs.ListenOptions{Backlog: 1})
		for range 2 {
			winner := resolve(t, p, l.Addr(), endConfig{}).connect(verbs.ConnParams{})
			loser := resolve(t, p, l.Addr(), endConfig{}).connect(verbs.ConnParams{})
			var err error
			select {
			case err = <-loser:
			case err = <-winner:
				winner = loser
			}
			var rejected *verbs.RejectError
			require.ErrorAs(t, err, &rejected)
			require.Empty(t, rejected.Data)
			accept(t, l, endConfig{})
			require.NoError(t, <-winner)
		}
	})
}

func TestDisconnectEndsConnect(t *testing.T) {
	onAll(t, func(t *testing.T, mk newProvider) {
		p := mk(soft.Personality{})
		l := listen(t, p, verbs.ListenOptions{})
		a := resolve(t, p, l.Addr(), endConfig{})
		done := a.connect(verbs.ConnParams{})
		ep, _, err := l.Next()
		require.NoError(t, err)
		require.NoError(t, a.ep.Disconnect())
		require.ErrorIs(t, <-done, verbs.ErrClosed)
		b := newEnd(t, ep, endConfig{})
		require.NoError(t, ep.Accept(verbs.ConnParams{}))
		b.await(verbs.EventDisconnected)
	})
}

func TestAddresses(t *testing.T) {
	for _, addr := range []string{"", "localhost:1", "127.0.0.1", "127.0.0.1:http", ":x"} {
		_, err := soft.TCP().Listen(addr, verbs.ListenOptions{})
		require.ErrorIs(t, err, syscall.EINVAL, addr)
		_, err = soft.TCP().Resolve(t.Context(), addr, verbs.PathOptions{})
		require.ErrorIs(t, err, syscall.EINVAL, addr)
	}
	l := listen(t, soft.NewMem(soft.Personality{}), verbs.ListenOptions{})
	err := <-resolve(t, soft.NewMem(soft.Personality{}), l.Addr(), endConfig{}).connect(verbs.ConnParams{})
	require.ErrorIs(t, err, syscall.ECONNREFUSED, "each NewMem has its own names")
}
