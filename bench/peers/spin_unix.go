//go:build unix

package main

import (
	"errors"
	"io"
	"net"
	"runtime"
	"syscall"

	"github.com/goxprt/xprt/bench/internal/stack"
)

// spinningStacks returns TCP whose readers never sleep. It shows how much of xprt's lead over plain
// TCP is bought with CPU time.
func spinningStacks() []stack.Stack {
	return []stack.Stack{stack.WrappedTCP("tcp-spin", func(c net.Conn) net.Conn {
		raw, _ := c.(*net.TCPConn).SyscallConn() // fails only for a nil connection
		s := &spinningConn{Conn: c, raw: raw}
		s.attempt = func(fd uintptr) { s.n, s.err = syscall.Read(int(fd), s.buf) }
		return s
	})}
}

// A spinningConn has one reader at a time.
type spinningConn struct {
	net.Conn
	raw syscall.RawConn

	// attempt is made once, and works on the fields below, so that a Read allocates nothing.
	attempt func(fd uintptr)
	buf     []byte
	n       int
	err     error
}

// attemptsPerTurn is how often a reader tries before it lets other goroutines run.
const attemptsPerTurn = 64

func (c *spinningConn) Read(p []byte) (int, error) {
	c.buf = p
	for attempts := 1; ; attempts++ {
		if err := c.raw.Control(c.attempt); err != nil {
			return 0, err
		}
		switch {
		case c.err == nil:
			if c.n == 0 && len(p) > 0 {
				return 0, io.EOF
			}
			return c.n, nil
		case errors.Is(c.err, syscall.EAGAIN), errors.Is(c.err, syscall.EINTR):
			if attempts%attemptsPerTurn == 0 {
				runtime.Gosched()
			}
		default:
			return 0, c.err
		}
	}
}
