package stack

import (
	"context"
	"io"
	"net"
	"sync"
)

// A Socket is the one TCP connection at a time of a peer's client. It gives the peer what xprt has
// built in: a way to break the link, and counters.
type Socket struct {
	addr string
	path *Path

	mu     sync.Mutex
	conn   net.Conn // nil once broken
	dials  uint64
	links  uint64
	closed bool
}

// NewSocket returns a Socket that has not dialed yet. The path may be nil.
func NewSocket(addr string, path *Path) *Socket {
	s := &Socket{addr: addr, path: path}
	path.carry(s)
	return s
}

// Dial makes a connection, which replaces the last.
func (s *Socket) Dial(ctx context.Context) (net.Conn, error) {
	s.mu.Lock()
	s.dials++
	s.mu.Unlock()
	if err := s.path.check(); err != nil {
		return nil, err
	}
	c, err := new(net.Dialer).DialContext(ctx, "tcp", s.addr)
	if err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if err = s.path.check(); s.closed {
		err = net.ErrClosed
	}
	if err != nil {
		_ = c.Close()
		return nil, err
	}
	s.conn = c
	s.links++
	return c, nil
}

// Conn returns the connection, or nil if it was broken.
func (s *Socket) Conn() net.Conn {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.conn
}

// Break closes the connection beneath its user.
func (s *Socket) Break() {
	s.mu.Lock()
	c := s.conn
	s.conn = nil
	s.mu.Unlock()
	if c != nil {
		_ = c.Close()
	}
}

// Counters counts dials and connections.
func (s *Socket) Counters() Counters {
	s.mu.Lock()
	defer s.mu.Unlock()
	return Counters{Provider: "tcp", Reconnects: max(s.links, 1) - 1, DialAttempts: s.dials}
}

// Close breaks the connection for good.
func (s *Socket) Close() error {
	s.mu.Lock()
	s.closed = true
	s.mu.Unlock()
	s.Break()
	return nil
}

// A Call is [Client.Call] on one connection.
type Call func(request, buf []byte) ([]byte, error)

// Redial makes a Client of a peer that does not reconnect by itself. open starts the peer on a
// connection. The first call after a break dials again, without waiting for an error.
func Redial(ctx context.Context, s *Socket, open func(net.Conn) (Call, io.Closer)) (Client, error) {
	r := &redialer{Socket: s, open: open}
	if _, err := r.current(ctx); err != nil {
		return nil, err
	}
	return r, nil
}

type redialer struct {
	*Socket
	open func(net.Conn) (Call, io.Closer)

	dialing sync.Mutex // taken before the Socket's
	call    Call
	peer    io.Closer
}

func (r *redialer) current(ctx context.Context) (Call, error) {
	r.dialing.Lock()
	defer r.dialing.Unlock()
	if r.Conn() == nil {
		c, err := r.Dial(ctx)
		if err != nil {
			return nil, err
		}
		if r.peer != nil {
			_ = r.peer.Close()
		}
		r.call, r.peer = r.open(c)
	}
	return r.call, nil
}

func (r *redialer) Call(request, buf []byte) ([]byte, error) {
	call, err := r.current(context.Background())
	if err != nil {
		return nil, err
	}
	return call(request, buf)
}

func (r *redialer) Close() error {
	err := r.Socket.Close()
	r.dialing.Lock()
	defer r.dialing.Unlock()
	_ = r.peer.Close() // it finds its connection closed
	return err
}
