//go:build linux && cgo

package standin_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/internal/standin"
	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/transport/rpc"
)

// sizes straddle every profile's inline limit, and the sizes of the buffers.
var sizes = []int{1, 48, 64, 80, 96, 101, 220, 252, 513, 8 << 10, 64<<10 + 1, 700_001}

// breaks is the least number of reconnects in each test.
const breaks = 20

var errChanged = errors.New("the data arrived changed")

// connect returns the two ends of a new Conn, which close with the test.
func connect(t testing.TB, ln *transport.Listener, url string, cfg *transport.Config) (client, server *transport.Conn) {
	client, err := transport.Dial(limitedContext(t), url, cfg)
	require.NoError(t, err)
	accepted, err := ln.Accept()
	require.NoError(t, err)
	server = accepted.(*transport.Conn)
	t.Cleanup(func() {
		var closing sync.WaitGroup
		closing.Go(func() { assert.NoError(t, client.Close()) })
		assert.NoError(t, server.Close())
		closing.Wait()
	})
	require.Equal(t, "rdma", client.Stats().Provider)
	return client, server
}

func listen(t testing.TB, ip string, cfg *transport.Config) *transport.Listener {
	ln, err := transport.Listen("rdma://"+net.JoinHostPort(ip, "0"), cfg)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, ln.Close()) })
	return ln
}

// echo sends data there and back, and calls midway while it is in flight.
func echo(client, server *transport.Conn, data []byte, midway func()) error {
	deadline := time.Now().Add(waitLimit)
	got := make([]byte, len(data))
	for _, way := range [][2]*transport.Conn{{client, server}, {server, client}} {
		_ = way[0].SetDeadline(deadline)
		if _, err := way[0].Write(data); err != nil {
			return err
		}
		midway()
		_ = way[1].SetDeadline(deadline)
		clear(got)
		if _, err := io.ReadFull(way[1], got); err != nil {
			return err
		}
		if !bytes.Equal(got, data) {
			return fmt.Errorf("%d bytes: %w", len(data), errChanged)
		}
	}
	return nil
}

// streams echoes on several Conns at once, whose ends take turns to break the link.
func streams(t *testing.T, sharing transport.Sharing, wantShared bool) {
	cfg := config()
	cfg.Sharing = sharing
	ln := listen(t, host, cfg)
	var all sync.WaitGroup
	defer all.Wait()
	for conn := range 3 {
		client, server := connect(t, ln, ln.URL(), cfg)
		require.Equal(t, wantShared, server.Stats().Shared)
		all.Go(func() {
			for turn := 0; turn < 2*len(sizes) || client.Stats().Reconnects < breaks; turn++ {
				midway := func() {}
				if turn >= len(sizes) {
					midway = []*transport.Conn{client, server}[(turn+conn)%2].Reconnect
				}
				data := noise(make([]byte, sizes[turn%len(sizes)]), 100*turn+conn)
				if !assert.NoError(t, echo(client, server, data, midway)) {
					return
				}
			}
		})
	}
}

func wildcard(t *testing.T) {
	ln := listen(t, "", config())
	port := strconv.Itoa(ln.Addr().(*net.TCPAddr).Port)
	for _, ip := range []string{host, host6} {
		cfg := config()
		cfg.Source = netip.MustParseAddr(ip)
		client, server := connect(t, ln, "rdma://"+net.JoinHostPort(ip, port), cfg)
		require.NoError(t, echo(client, server, []byte(ip), func() {}))
	}
}

var mirror = rpc.Proc{Program: 0x20000001, Version: 1, Procedure: 1}

func handleMirror(_ context.Context, req *rpc.Request, reply *rpc.Reply) error {
	in, _, err := rpc.Opaque(req.Args)
	if err != nil {
		return err
	}
	out, err := reply.Alloc(len(in))
	if err != nil {
		return err
	}
	copy(out, in)
	return reply.WriteData(out)
}

// calls makes calls of every size from several goroutines, one of which keeps breaking the link.
func calls(t *testing.T, sharing transport.Sharing) {
	cfg := &rpc.Config{Transport: config()}
	cfg.Transport.Sharing = sharing
	var mux rpc.Mux
	mux.Handle(mirror, handleMirror)
	server, err := rpc.Listen("rdma://"+host+":0", &mux, cfg)
	require.NoError(t, err)
	defer server.Close()
	client, err := rpc.Dial(limitedContext(t), server.URL(), cfg)
	require.NoError(t, err)
	defer client.Close()

	var all sync.WaitGroup
	for caller := range 4 {
		all.Go(func() {
			largest := sizes[len(sizes)-1]
			memory := make([]byte, 2*largest)
			if caller%2 == 0 { // in place, where the others' data is copied
				buffer, err := rpc.NewBuffer(len(memory))
				if !assert.NoError(t, err) {
					return
				}
				defer buffer.Close()
				memory = buffer.Bytes()
			}
			for turn := 0; turn < 2*len(sizes) || client.Stats().Reconnects < breaks; turn++ {
				size := sizes[(turn+3*caller)%len(sizes)]
				call := rpc.Call{Proc: mirror, Data: noise(memory[:size], 100*turn+caller), Into: memory[largest:][:size]}
				if !assert.NoError(t, client.Do(limitedContext(t), &call)) ||
					!assert.True(t, bytes.Equal(call.Data, call.ResultData), "%d bytes came back changed", size) {
					return
				}
				if caller == 0 && turn >= len(sizes) {
					client.Reconnect()
				}
			}
		})
	}
	all.Wait()
}

// BenchmarkRoundTrip drives both ends from one goroutine, so it is the CPU cost of 64 bytes there
// and back, with no waiting. scripts/instructions counts it.
func BenchmarkRoundTrip(b *testing.B) {
	if !standin.Running() {
		b.Skip("needs the stand-in: go run ./internal/standin/run go test -run - -bench . ./internal/standin")
	}
	cfg := config()
	cfg.Polling = transport.PollBusy
	ln := listen(b, host, cfg)
	client, server := connect(b, ln, ln.URL(), cfg)
	out, in := noise(make([]byte, 64), 1), make([]byte, 64)
	pass := func(from, to *transport.Conn, data []byte) {
		if _, err := from.Write(data); err != nil {
			b.Fatal(err)
		}
		if _, err := io.ReadFull(to, in); err != nil {
			b.Fatal(err)
		}
	}
	for b.Loop() {
		pass(client, server, out)
		pass(server, client, in)
	}
	require.Equal(b, out, in)
}
