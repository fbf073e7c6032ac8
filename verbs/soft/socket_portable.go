package soft

import (
	"errors"
	"net"
	"os"
	"sync"
	"time"
)

const (
	outboxSize   = 128 << 10       // bytes that may wait for the writer
	closeTimeout = 2 * time.Second // how long they may take to leave after the close
	idleReadSize = 256             // size of the read that an idle connection waits in
)

var (
	stages   = sync.Pool{New: func() any { return new([stageSize]byte) }}
	outboxes = sync.Pool{New: func() any { return new(outbox) }}
)

// An outbox always has room for a frameClose.
type outbox [outboxSize + shortHeader]byte

// A portableSocket uses only package net, and so works on every system. Its two goroutines make the
// blocking calls on buffers of their own, since an mkey must not be held across a call that may block.
// They end with the connection, at most closeTimeout after close.
type portableSocket struct {
	conn *net.TCPConn
	link *tcpLink

	mu           sync.Mutex
	canRead      sync.Cond
	canWrite     sync.Cond
	in           []byte // read, and not yet taken
	eof          bool
	out          *outbox // nil while there is nothing to write
	outLen       int
	broken       bool
	wantRead     bool
	wantWrite    bool
	finishing    bool // no more writes will come
	closed       bool
	awaitingPeer bool // closed, and waiting for the peer to hang up
}

func newPortableSocket(conn *net.TCPConn, l *tcpLink) *portableSocket {
	s := &portableSocket{conn: conn, link: l, wantRead: true}
	s.canRead.L, s.canWrite.L = &s.mu, &s.mu
	go s.readLoop()
	go s.writeLoop()
	return s
}

func (s *portableSocket) readLoop() {
	small := make([]byte, idleReadSize)
	for full, open := false, true; open; {
		buf := small
		var large *[stageSize]byte
		if full {
			large = stages.Get().(*[stageSize]byte)
			buf = large[:]
		}
		n, err := s.conn.Read(buf)
		full = n >= idleReadSize
		if err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
			_ = s.conn.SetLinger(0) // the peer has ended it, so the close is to be a reset
		}
		open = s.deliver(buf[:n], err != nil) && err == nil
		if large != nil {
			stages.Put(large)
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.awaitingPeer = false
	s.canWrite.Signal()
}

// deliver passes b to the link, waiting while that is stalled, and reports whether to go on reading.
func (s *portableSocket) deliver(b []byte, eof bool) bool {
	stage := stages.Get().(*[stageSize]byte)
	defer stages.Put(stage)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.in, s.eof = b, eof
	for !s.closed && (len(s.in) > 0 || eof) {
		s.mu.Unlock()
		s.link.readable(stage[:], eof)
		s.mu.Lock()
		if len(s.in) > 0 && !eof && !s.wantRead && !s.closed {
			s.canRead.Wait()
		}
	}
	s.in = nil
	return !s.closed || s.awaitingPeer
}

func (s *portableSocket) read(a, b []byte) (int, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	n := copy(a, s.in)
	n += copy(b, s.in[n:])
	s.in = s.in[n:]
	return n, n > 0 || !s.eof
}

func (s *portableSocket) write(v *vector) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.broken || s.finishing {
		return 0
	}
	if s.out == nil {
		s.out = outboxes.Get().(*outbox)
	}
	before := s.outLen
	for _, b := range v.bufs {
		s.outLen += copy(s.out[s.outLen:outboxSize], b)
	}
	s.canWrite.Signal()
	return s.outLen - before
}

func (s *portableSocket) writeLoop() {
	s.mu.Lock()
	for s.out != nil || !s.finishing {
		out, n := s.out, s.outLen
		wake := s.wantWrite && !s.broken
		if out == nil && !wake {
			s.canWrite.Wait()
			continue
		}
		s.out, s.outLen = nil, 0
		s.mu.Unlock()
		var err error
		if out != nil {
			_, err = s.conn.Write(out[:n])
			outboxes.Put(out)
		} else {
			s.link.writable()
		}
		s.mu.Lock()
		s.broken = s.broken || err != nil
	}
	if !s.closed {
		_ = s.conn.CloseWrite()
	}
	for !s.closed || s.awaitingPeer {
		s.canWrite.Wait()
	}
	s.mu.Unlock()
	_ = s.conn.Close()
}

func (s *portableSocket) want(read, write bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.wantRead, s.wantWrite = read, write
	s.canRead.Signal()
	s.canWrite.Signal()
}

func (s *portableSocket) closeWrite() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.finishing = true
	s.canWrite.Signal()
}

// close cannot reset the connection to avoid TIME_WAIT, because it cannot learn whether all its bytes
// were acknowledged. So with closePeerFirst it asks the peer to close, and reads until that happens.
func (s *portableSocket) close(how closeMode) {
	s.mu.Lock()
	defer s.mu.Unlock()
	_ = s.conn.SetDeadline(time.Now().Add(closeTimeout))
	switch {
	case how == closeReset || s.eof:
		abort(s.conn)
	case how == closePeerFirst && !s.finishing:
		if s.out == nil {
			s.out = outboxes.Get().(*outbox)
		}
		s.outLen = len((&header{kind: frameClose}).append(s.out[:s.outLen]))
		s.awaitingPeer = true
	}
	s.finishing, s.closed = true, true
	s.canRead.Signal()
	s.canWrite.Signal()
}
