package oncrdma

import (
	"sync"
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/quota"
	"github.com/goxprt/xprt/internal/resume"
	"github.com/goxprt/xprt/internal/wire"
)

// A Server serves the calls of one link, and ends with it. It implements [wire.Association].
type Server struct {
	association
	wire.StandardServer
	channel serverChannel
	account *quota.Account
	running sync.WaitGroup // calls

	// Guarded by mu.
	calls      map[*call]struct{}
	unanswered int // calls whose answer has not been queued
	shutdown   wire.Shutdown
}

// A serverChannel is a server on its link.
type serverChannel struct {
	channel
	server   *Server
	canRead  bool // the client serves RDMA Reads
	piece    int  // the most that one call transfers at a time
	liveness liveness
}

// NewServer returns a server on the link of s, and its protocol. Calls wait for Start, which must follow.
func NewServer(s *resume.Session, opts *Options, cfg wire.Config) (*Server, resume.Protocol) {
	srv := &Server{calls: make(map[*call]struct{})}
	srv.init(s, opts, cfg)
	srv.pinned.IsServer = true
	srv.account = cfg.Quota.Open(srv)
	return srv, protocol{attach: srv.attach, end: srv.end}
}

// Start begins to run calls.
func (s *Server) Start() {
	s.start(sync.OnceFunc(func() {
		s.running.Wait()
		s.account.Close()
	}))
}

// GoAway implements [wire.Association].
func (s *Server) GoAway() (idle bool) {
	s.Shortage(s.account.Stalled())
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.shutdown.Step(len(s.calls)+s.channel.messages > 0)
}

// Shortage implements [quota.Holder].
func (s *Server) Shortage(stalled time.Duration) {
	if s.cfg.TimedOut(stalled) {
		s.End(wire.ErrStalled)
	}
}

func (s *Server) attach(l *link.Link, peer resume.Peer) resume.Channel {
	s.mu.Lock()
	defer s.mu.Unlock()
	ch := &s.channel
	ch.init(&s.association, l, peer)
	ch.server, ch.canRead, ch.piece = s, peer.Params.InitiatorDepth > 0, pieceSize(l.Domain())
	ch.liveness.since = time.Now()
	l.RequestTick()
	return ch
}

func (s *Server) end(cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.endLocked(cause)
	for c := range s.calls {
		c.Cancel()
	}
}

// Receive implements [resume.Channel].
func (ch *serverChannel) Receive(msg []byte) {
	s := ch.server
	ch.countReceived(len(msg))
	s.mu.Lock()
	defer s.mu.Unlock()
	if !codec.Answerable(msg) || s.shutdown.Begun() || ch.closed || ch.link.Err() != nil {
		return
	}
	// Linux gives the credit of an interrupted call to the next, so allow some excess.
	if inFlight := s.unanswered + ch.messages + 1; inFlight > 2*ch.backed {
		ch.link.Fail(wire.Violation("it has %d calls in flight on %d credits", inFlight, ch.backed))
		return
	}
	c := &call{server: s}
	body, err := c.header.Parse(msg)
	if err != nil {
		ch.sendLocked(ch.fault(&c.header), nil)
		return
	}
	if c.header.Proc == codec.ProcMsg {
		c.base = wire.Clone(body)
	}
	s.calls[c] = struct{}{}
	s.unanswered++
	s.running.Go(c.serve)
}

// fault returns the answer to a message that cannot be used. The RFC has one code for every cause but the version.
func (ch *serverChannel) fault(to *codec.RDMAHeader) []byte {
	h := codec.RDMAHeader{XID: to.XID, Version: to.Version, Proc: codec.ProcError, Fault: codec.FaultChunk}
	if to.Version != codec.RDMAVersion {
		h.Fault, h.Detail = codec.FaultVersion, [2]uint32{codec.RDMAVersion, codec.RDMAVersion}
	}
	return ch.header(&h, 0)
}

// Close implements [resume.Channel].
func (ch *serverChannel) Close() {
	ch.server.mu.Lock()
	defer ch.server.mu.Unlock()
	ch.closeLocked()
}

// answer sends a call's last message.
func (s *Server) answer(msg []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.answerLocked(msg)
	s.channel.sender.PumpLocked()
}

func (s *Server) answerLocked(msg []byte) {
	s.unanswered--
	s.channel.sendLocked(msg, nil)
}
