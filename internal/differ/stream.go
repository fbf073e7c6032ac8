//go:build unix

package differ

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
)

// A stream is what a bare connection carries in one direction, in place of calls.
type stream struct {
	Writer role
	Size   int
}

func (s stream) bytes() []byte {
	data := make([]byte, s.Size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data) // never fails
	return data
}

// A streamEnd is the writer or the reader of a stream. Its stop is to write it all and close.
type streamEnd struct {
	childConfig
	conns *connections
	ln    net.Listener
	conn  net.Conn
	read  chan Outcome
}

func newStreamEnd(cfg childConfig, conns *connections) *streamEnd {
	return &streamEnd{childConfig: cfg, conns: conns, read: make(chan Outcome, 1)}
}

func (s *streamEnd) execute(c command) Outcome {
	var err error
	switch c {
	case listen:
		s.ln, err = s.listen(s.conns)
	case accept:
		s.conn, err = s.ln.Accept()
	case connect:
		s.conn, err = s.dialer(s.conns)(context.Background(), "tcp", s.Addr)
	case beginRead:
		go func() { s.read <- s.readAll() }()
	case awaitRead:
		return <-s.read
	default:
		return "no command for a stream"
	}
	must(err)
	return done
}

func (s *streamEnd) readAll() Outcome {
	got, err := io.ReadAll(s.conn)
	switch {
	case err != nil:
		return Outcome(fmt.Sprintf("%d bytes, and then %v", len(got), err))
	case !bytes.Equal(got, s.Stream.bytes()):
		return Outcome(fmt.Sprintf("%d other bytes, and then EOF", len(got)))
	}
	return whole
}

func (s *streamEnd) stop() error {
	if _, err := s.conn.Write(s.Stream.bytes()); err != nil {
		return err
	}
	return s.conn.Close()
}
