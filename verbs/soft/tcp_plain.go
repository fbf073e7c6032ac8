package soft

import (
	"errors"
	"io"
	"net"
	"os"
	"strings"
	"sync"
	"time"
)

// This file lets plain TCP peers share a port with the device's own.

const (
	// plainAfter is how long a client may be silent before it counts as plain: one whose server speaks first.
	plainAfter = time.Second
	// lastLook is the end of that time, as a read of its own. If this process was paused, the deadline
	// before it passes with the greeting unread.
	lastLook = 50 * time.Millisecond
)

// ErrPlainPeer is matched by the error of a Connect on TCP that reached a server and got no greeting
// from it: it said something else, hung up, or was silent for [verbs.PathOptions].PlainAfter.
var ErrPlainPeer = errors.New("a plain TCP server")

type plainPeerError struct{ error }

func (e plainPeerError) Unwrap() error      { return e.error }
func (plainPeerError) Is(target error) bool { return target == ErrPlainPeer }

// readStart reads until the bytes are the start of a greeting, or cannot become that in time. It also reports whether the
// client has hung up without a byte.
func (l *tcpListener) readStart(conn net.Conn) (start []byte, left bool) {
	start = make([]byte, 0, len(wireMagic))
	for _, wait := range []time.Duration{plainAfter - lastLook, lastLook} {
		stop := l.limit(conn, wait)
		for err := error(nil); err == nil && len(start) < len(wireMagic) && strings.HasPrefix(wireMagic, string(start)); {
			var n int
			n, err = conn.Read(start[len(start):len(wireMagic)])
			start = start[:len(start)+n]
			left = left || len(start) == 0 && err != nil && !errors.Is(err, os.ErrDeadlineExceeded)
		}
		stop()
	}
	return start, left
}

// asPlain returns conn as a listener of package net would, with start still to be read.
func asPlain(conn *net.TCPConn, start []byte, left bool) net.Conn {
	_ = conn.SetReadDeadline(time.Time{})
	_ = conn.SetKeepAliveConfig(net.KeepAliveConfig{Enable: true})
	return &plainConn{Conn: conn, tcp: conn, start: start, left: left}
}

// A plainConn gives back the bytes that showed it to be plain. It has only those methods of a TCPConn
// that cannot read past them.
type plainConn struct {
	net.Conn
	tcp  *net.TCPConn
	left bool

	mu    sync.Mutex
	start []byte
}

func (c *plainConn) Read(p []byte) (int, error) {
	c.mu.Lock()
	n := copy(p, c.start)
	c.start = c.start[n:]
	c.mu.Unlock()
	if n > 0 {
		return n, nil
	}
	return c.tcp.Read(p)
}

// Left reports whether the client had hung up without a byte, as a health check does. It may still be reading.
func (c *plainConn) Left() bool { return c.left }

func (c *plainConn) ReadFrom(r io.Reader) (int64, error) { return c.tcp.ReadFrom(r) }
func (c *plainConn) CloseWrite() error                   { return c.tcp.CloseWrite() }
