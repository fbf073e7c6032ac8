package stack

import (
	"context"
	"encoding/binary"
	"io"
	"net"
	"sync"

	"github.com/goxprt/xprt/transport"
)

// sinkBuffer is large enough that a sink's reads never limit the stream.
const sinkBuffer = 256 << 10

// Conn returns the stack of xprt's Conn.
func Conn() Stack {
	return Stack{
		Name: "xprt", Resumes: true,
		Listen: func(spec Spec, h Handler) (Server, error) {
			cfg, err := spec.Config(nil)
			if err != nil {
				return nil, err
			}
			ln, err := transport.Listen(spec.Addr, cfg)
			if err != nil {
				return nil, err
			}
			return connServer{Accept(ln, func(c net.Conn) { serveStream(c, spec, h) }), ln}, nil
		},
		Dial: func(ctx context.Context, url string, spec Spec, path *Path) (Client, error) {
			cfg, err := spec.Config(path)
			if err != nil {
				return nil, err
			}
			c, err := transport.Dial(ctx, url, cfg)
			if err != nil {
				return nil, err
			}
			return connClient{c}, nil
		},
	}
}

type connServer struct {
	Server
	ln *transport.Listener
}

func (s connServer) URL() string        { return s.ln.URL() }
func (s connServer) Counters() Counters { return ConnCounters(s.ln.Stats().Total) }

type connClient struct{ c *transport.Conn }

func (c connClient) Call(request, buf []byte) ([]byte, error) { return exchange(c.c, request, buf) }
func (c connClient) Break()                                   { c.c.Reconnect() }
func (c connClient) Counters() Counters                       { return ConnCounters(c.c.Stats()) }
func (c connClient) Close() error                             { return c.c.Close() }
func (c connClient) Paths() []transport.PathStats             { return c.c.Paths() }
func (c connClient) Conn() net.Conn                           { return c.c }

// ConnCounters picks the Counters from a Conn's statistics.
func ConnCounters(s transport.Stats) Counters {
	return Counters{s.Provider, s.Reconnects, s.DialAttempts, s.ReplayedBytes, 0, s.DrainTime, s.DrainTimeouts}
}

// TCP returns the stack of package net's TCP, which has Nagle's algorithm off.
func TCP() Stack { return WrappedTCP("tcp", func(c net.Conn) net.Conn { return c }) }

// WrappedTCP is [TCP] with both ends of each connection passed through wrap.
func WrappedTCP(name string, wrap func(net.Conn) net.Conn) Stack {
	return Stack{
		Name: name,
		Listen: func(spec Spec, h Handler) (Server, error) {
			ln, err := spec.ListenTCP()
			if err != nil {
				return nil, err
			}
			return Accept(ln, func(c net.Conn) { serveStream(wrap(c), spec, h) }), nil
		},
		Dial: func(ctx context.Context, url string, _ Spec, path *Path) (Client, error) {
			return Redial(ctx, NewSocket(url, path), func(c net.Conn) (Call, io.Closer) {
				c = wrap(c)
				return func(request, buf []byte) ([]byte, error) { return exchange(c, request, buf) }, c
			})
		},
	}
}

func exchange(c net.Conn, request, buf []byte) ([]byte, error) {
	if _, err := c.Write(request); err != nil {
		return nil, err
	}
	_, err := io.ReadFull(c, buf)
	return buf, err
}

// serveStream returns at the first error, which the client sees as the end of its connection.
func serveStream(c net.Conn, spec Spec, h Handler) {
	switch spec.Service {
	case CopyBack:
		_, _ = io.Copy(c, c)
	case Sink:
		buf := make([]byte, sinkBuffer)
		for total := uint64(0); ; {
			n, err := c.Read(buf)
			if total += uint64(n); err == nil && n > 0 && buf[n-1] == Mark {
				_, err = c.Write(binary.LittleEndian.AppendUint64(buf[:0], total))
			}
			if err != nil {
				return
			}
		}
	default:
		buf := make([]byte, spec.Size)
		for {
			if _, err := io.ReadFull(c, buf); err != nil {
				return
			}
			if _, err := c.Write(h(buf)); err != nil {
				return
			}
		}
	}
}

// Accept returns a Server that owns ln, and runs serve for each connection and then closes it.
func Accept(ln net.Listener, serve func(net.Conn)) Server {
	a := &acceptor{ln: ln}
	ctx, cancel := context.WithCancel(context.Background())
	a.cancel = cancel
	a.running.Go(func() {
		for {
			c, err := ln.Accept()
			if err != nil {
				return
			}
			a.running.Go(func() {
				defer c.Close()
				defer context.AfterFunc(ctx, func() { _ = c.Close() })()
				serve(c)
			})
		}
	})
	return a
}

type acceptor struct {
	ln      net.Listener
	cancel  context.CancelFunc
	running sync.WaitGroup
}

func (a *acceptor) URL() string        { return a.ln.Addr().String() }
func (a *acceptor) Counters() Counters { return Counters{} }

func (a *acceptor) Close() error {
	err := a.ln.Close()
	a.cancel()
	a.running.Wait()
	return err
}
