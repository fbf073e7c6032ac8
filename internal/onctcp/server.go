package onctcp

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/quota"
	"github.com/goxprt/xprt/internal/wire"
)

const (
	// checkEvery is how often the socket is checked while calls are unanswered, since nobody may be reading it.
	checkEvery = time.Second
	// piece is how much is read or written between signs of progress.
	piece = 64 << 10
	// A record's memory is charged as it comes: firstStep at most to begin with, and then fourfold.
	firstStep = 1<<20 + 4<<10
)

// A Server serves the calls of one connection. It implements [wire.Association].
//
// Each call has a goroutine, which reads the call's record and then starts the next one. A client knows no credits, so it is
// not read while it has Credits calls unanswered, or while one waits for memory.
type Server struct {
	conn
	wire.StandardServer
	account *quota.Account
	credits chan struct{} // a semaphore that counts the unanswered calls, and the one being read
	writing sync.Mutex

	mu         sync.Mutex
	calls      map[*call]struct{}
	inputEnded bool // the client has shut down its sending side
	shutdown   wire.Shutdown
	check      *time.Timer
}

// NewServer returns a server, which owns nc. unread has been read from that already. Start must follow.
func NewServer(nc net.Conn, unread []byte, cfg wire.Config) *Server {
	s := &Server{credits: make(chan struct{}, cfg.Credits), calls: make(map[*call]struct{})}
	s.init(nc, io.MultiReader(bytes.NewReader(unread), nc), cfg, int64(cfg.MaxPayload)+codec.MaxCallHeader+wire.PayloadSlack)
	s.account = cfg.Quota.Open(s)
	return s
}

// Start begins to read calls.
func (s *Server) Start() {
	s.tasks.Go(s.serveNext)
	s.tasks.Done()
}

// End implements [wire.Association].
func (s *Server) End(cause error) {
	s.end(cause, s.account.Close)
	s.mu.Lock()
	defer s.mu.Unlock()
	for c := range s.calls {
		c.Cancel()
	}
	if s.check != nil {
		s.check.Stop()
	}
}

// GoAway implements [wire.Association].
func (s *Server) GoAway() (idle bool) {
	s.Shortage(s.account.Stalled())
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.shutdown.Step(len(s.calls) > 0)
}

// Shortage implements [quota.Holder].
func (s *Server) Shortage(stalled time.Duration) {
	if s.cfg.TimedOut(stalled) {
		s.End(wire.ErrStalled)
	}
}

// serveNext reads, runs and answers one call.
func (s *Server) serveNext() {
	c, err := s.nextCall()
	if errors.Is(err, io.EOF) { // the client may still wait for its replies
		s.leave(nil)
		return
	} else if err != nil {
		s.End(err)
		return
	}
	defer s.leave(c)
	defer c.answer() // also if the handler ends its goroutine
	if c.Result.Status.Code == codec.Success {
		s.cfg.Serve(&c.Incoming)
	}
}

// nextCall reads the start of a call, once there is a credit for it.
func (s *Server) nextCall() (*call, error) {
	select {
	case s.credits <- struct{}{}:
	case <-s.ctx.Done():
		return nil, net.ErrClosed
	}
	for {
		c := &call{server: s}
		err := s.in.begin()
		if err == nil {
			c.record, err = s.in.appendUpTo(c.start[:0], len(c.start))
		}
		s.cfg.Counters.Received.Add(uint64(len(c.record)))
		switch {
		case err != nil:
			return nil, err
		case !codec.IsCall(c.record):
			return nil, wire.Violation("a record is not an RPC call")
		case s.enter(c):
			return c, nil
		}
		if err := s.in.skip(); err != nil {
			return nil, err
		}
	}
}

// enter reports whether the call is to be served.
func (s *Server) enter(c *call) bool {
	c.Body, c.Claim, c.Limit = c, s.account.Claim(0), s.cfg.MaxPayload
	c.headerSize = c.ParseCall(c.record)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.shutdown.Begun() || s.ctx.Err() != nil {
		return false
	}
	s.calls[c] = struct{}{}
	if s.check == nil {
		s.check = time.AfterFunc(checkEvery, s.checkClient)
	}
	return true
}

// leave frees the credit of c, which has been answered. A nil c means that the input has ended.
func (s *Server) leave(c *call) {
	s.mu.Lock()
	delete(s.calls, c)
	s.inputEnded = s.inputEnded || c == nil
	finished := s.inputEnded && len(s.calls) == 0
	s.mu.Unlock()
	if c != nil {
		c.Reset()
	}
	<-s.credits
	if finished {
		s.End(io.EOF)
	}
}

func (s *Server) checkClient() {
	if err := checkSocket(s.Conn); err != nil {
		s.End(err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.calls) > 0 && s.ctx.Err() == nil {
		s.check.Reset(checkEvery)
	} else {
		s.check = nil
	}
}

// A call is the [wire.Body] of its own Incoming.
type call struct {
	wire.Incoming
	server     *Server
	start      [codec.MaxCallHeader + 200]byte
	record     []byte // as far as it has been read
	headerSize int
	passedOn   bool // the next call has the reader
}

// Load implements [wire.Body].
func (c *call) Load(ctx context.Context, _ bool) error {
	s := c.server
	var memory []byte
	for !s.in.ended() {
		if len(c.record) >= len(memory) {
			larger, err := c.grow(ctx, memory)
			if err != nil {
				return err
			}
			c.record = larger[:copy(larger, c.record)]
			wire.PutBuffer(memory)
			memory = larger
		}
		n, err := s.in.read(memory[len(c.record):min(len(memory), len(c.record)+piece)])
		c.record = memory[:len(c.record)+n]
		c.Claim.Moved(0) // all of it stays in transit, so that a pause at any point is a stall
		s.cfg.Counters.Received.Add(uint64(n))
		if err != nil {
			s.End(err)
			return err
		}
	}
	c.passOn()
	if memory == nil {
		memory = wire.Clone(c.record)
	} else {
		c.Claim.Settle()
	}
	c.Give(memory)
	c.Args = slices.Clip(memory[c.headerSize:len(c.record)])
	if len(c.Args) > s.cfg.MaxPayload+wire.PayloadSlack {
		return wire.TooLarge("arguments", int64(len(c.Args)), s.cfg.MaxPayload)
	}
	return nil
}

// grow returns the memory that takes the place of old, once there is room for the difference.
func (c *call) grow(ctx context.Context, old []byte) ([]byte, error) {
	in := &c.server.in
	size, most := max(firstStep, 4*int64(len(old))), in.limit
	if in.last {
		most = in.size
	} else {
		size = min(size, max(in.size, 4*int64(len(old))))
	}
	n := int(min(size, most))
	if err := c.Claim.Acquire(ctx, wire.BufferSize(n)-cap(old), quota.Inbound); err != nil {
		return nil, err
	}
	return wire.GetBuffer(n), nil
}

// LoadData implements [wire.Body]. It is never called, since no call here has a DataSize.
func (*call) LoadData(context.Context, []byte) ([]byte, error) { return nil, errors.ErrUnsupported }

// passOn drops what is unread of the call, and starts the goroutine of the next.
func (c *call) passOn() {
	s := c.server
	if c.passedOn {
		return
	}
	c.passedOn = true
	if err := s.in.skip(); err != nil {
		s.End(err)
	} else {
		s.tasks.Go(s.serveNext)
	}
}

// answer writes the reply.
func (c *call) answer() {
	s := c.server
	c.passOn()
	record := c.ReplyHeader(make([]byte, codec.MarkSize, 256))
	size := len(record) + c.Result.Size
	codec.AppendMark(record[:0], size-codec.MarkSize)
	c.Claim.HoldUntilSent(size)
	s.cfg.Counters.Sent.Add(uint64(size))

	s.writing.Lock()
	defer s.writing.Unlock()
	batch := wire.GetBuffer(min(size, piece))
	batch = batch[:copy(batch, record)]
	defer wire.PutBuffer(batch)
	var err error
	write := func(p []byte) {
		if err == nil {
			_, err = s.Write(p)
			c.Claim.Moved(len(p))
		}
	}
	for _, part := range c.Result.Parts {
		for p := range slices.Chunk(part, piece) {
			if len(batch)+len(p) > piece {
				write(batch)
				batch = batch[:0]
			}
			batch = append(batch, p...)
		}
	}
	if write(batch); err != nil {
		s.End(err)
	}
}
