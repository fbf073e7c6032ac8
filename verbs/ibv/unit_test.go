//go:build linux && cgo

package ibv

import (
	"errors"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/goxprt/xprt/verbs"
)

func TestMissingLibraries(t *testing.T) {
	err := loadLibraries("libxprt-absent.so.1", "libxprt-absent.so.1")
	require.ErrorIs(t, err, verbs.ErrUnsupported)
	require.ErrorContains(t, err, "libxprt-absent.so.1")
	require.ErrorContains(t, err, "apt-get install libibverbs1 librdmacm1")
}

func TestAddresses(t *testing.T) {
	for in, want := range map[string]string{
		":7":                    "[::]:7",
		"192.0.2.1:65535":       "192.0.2.1:65535",
		"[::ffff:192.0.2.1]:80": "192.0.2.1:80",
		"[2001:db8::1]:258":     "[2001:db8::1]:258",
		"[fe80::1%3]:1":         "[fe80::1%3]:1",
		"[fe80::1%lo]:1":        "[fe80::1%1]:1",
	} {
		ap, err := parseAddr(in)
		require.NoError(t, err, in)
		sa, err := newSockaddr(ap)
		require.NoError(t, err, in)
		assert.Equal(t, want, sa.addrPort().String())
	}
	for _, in := range []string{"", ":", "192.0.2.1", "host:1", "192.0.2.1:65536", "::1:2", "rdma://192.0.2.1:1"} {
		_, err := Provider().Listen(in, verbs.ListenOptions{})
		assert.ErrorContains(t, err, "malformed address", in)
		_, err = Provider().Resolve(t.Context(), in, verbs.PathOptions{})
		assert.ErrorContains(t, err, "malformed address", in)
	}
	_, err := newSockaddr(netip.MustParseAddrPort("[fe80::1%no-such-link]:1"))
	assert.ErrorContains(t, err, "no-such-link")
}

func TestAckExponent(t *testing.T) {
	const unit = 4096 * time.Nanosecond
	for d, want := range map[time.Duration]uint8{1: 1, 2 * unit: 1, 2*unit + 1: 2, unit << 14: 14, 100 * time.Millisecond: 15, 1 << 62: 31} {
		assert.Equal(t, want, ackExponent(d), d)
	}
}

// The iWARP rows follow the kernel's source; Soft-RoCE cannot produce them.
func TestConnectError(t *testing.T) {
	const connectErr, unreachable, rejected, removal = 6, 7, 8, 11
	data := verbs.ConnParams{Data: []byte("no")}
	padding := verbs.ConnParams{Data: make([]byte, verbs.MaxRejectData)}
	for _, c := range []struct {
		name string
		ev   cmEvent
		want error // nil for a RejectError
	}{
		{"rejected", cmEvent{kind: rejected, status: 28, params: data}, nil},
		{"a neighbour has the port", cmEvent{kind: rejected, status: 28, params: padding}, syscall.ECONNREFUSED},
		{"no listener", cmEvent{kind: rejected, status: 8, params: data}, syscall.ECONNREFUSED},
		{"stale", cmEvent{kind: rejected, status: 10, params: data}, syscall.ECONNRESET},
		{"silent", cmEvent{kind: unreachable, status: -int(syscall.ETIMEDOUT)}, syscall.ETIMEDOUT},
		{"removed", cmEvent{kind: removal}, verbs.ErrDeviceGone},
		{"iWARP rejected", cmEvent{kind: rejected, status: -int(syscall.ECONNREFUSED), params: data}, nil},
		{"iWARP rejected by reset", cmEvent{kind: rejected, status: -int(syscall.ECONNRESET), params: data}, nil},
		{"iWARP no listener", cmEvent{kind: rejected, status: -int(syscall.ECONNREFUSED)}, syscall.ECONNREFUSED},
		{"iWARP failure", cmEvent{kind: connectErr, status: -int(syscall.EPROTO)}, syscall.EPROTO},
	} {
		err := connectError(c.ev)
		var reject *verbs.RejectError
		if assert.Equal(t, c.want == nil, errors.As(err, &reject), c.name) && c.want == nil {
			assert.Equal(t, data.Data, reject.Data, c.name)
		} else {
			assert.ErrorIs(t, err, c.want, c.name)
		}
	}
}

func TestEventFile(t *testing.T) {
	var pipe [2]int
	require.NoError(t, unix.Pipe2(pipe[:], unix.O_CLOEXEC))
	defer unix.Close(pipe[0])
	defer unix.Close(pipe[1])
	var got [1]byte
	interrupts := 2
	f, err := newEventFile(pipe[0], func() error {
		if interrupts--; interrupts >= 0 {
			return syscall.EINTR
		}
		_, err := unix.Read(pipe[0], got[:])
		return err
	})
	require.NoError(t, err)

	// The netpoller reports a burst once.
	_, err = unix.Write(pipe[1], []byte{0, 1, 2})
	require.NoError(t, err)
	for i := range byte(3) {
		require.NoError(t, f.next())
		require.Equal(t, i, got[0])
	}
	ended := make(chan error)
	go func() { ended <- f.next() }()
	f.interrupt()
	require.Error(t, <-ended)
	f.close()
	require.Error(t, f.next())
	_, err = unix.FcntlInt(uintptr(pipe[0]), unix.F_GETFD, 0)
	require.NoError(t, err, "the library's descriptor must stay open")
}
