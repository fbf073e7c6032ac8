// Package rpcstream is ONC RPC on a byte stream, with the record marking of RFC 5531. What outlives a
// stream is its user's, package rpc.
//
// The first call on a stream finds out whether both ends are xprt. If so, each later record starts
// with a [codec.RecordHeader], calls go both ways, and a large call is announced and sent only when its
// server has the memory. If not, each record is an RPC message and no more.
//
// A [Stream] has two goroutines, which read and write. Its two halves are the engine's wires.
// docs/rpc-wire.md has the format.
package rpcstream

import (
	"cmp"
	"errors"
	"io"
	"net"
	"sync"
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/internal/rpcwire"
)

// headSize is how much of each record is read before anything is decided.
const headSize = codec.RecordHeaderSize + codec.MaxUnannounced

var (
	errGoodbye = errors.New("this side has said goodbye")
	errStalled = errors.New("a transfer made no progress for Config.PeerTimeout")
)

// Config is one side's settings for a stream.
type Config struct {
	State    codec.RPCState // what Greet tells the server; this side keeps to its limits
	Serial   uint64         // owns the stream's blocks
	Blocks   *region.Arena  // for large calls and replies; nil to map each anew
	Patience time.Duration  // how long the peer may hold up a transfer; 0 for ever
	Carrier  Carrier        // nil unless the connection runs on one
}

// A Carrier is a connection that outlives links.
type Carrier interface {
	// Connected reports whether it has a link.
	Connected() bool
	// Abort ends it without trying to deliver what was written.
	Abort() error
}

// A Stream is RPC on one connection. Make it with [Greet] or [Welcome], open its halves, and Run it.
type Stream struct {
	Foreign bool           // the peer is not xprt
	Peer    codec.RPCState // else what it has said

	cfg  Config
	conn net.Conn

	// The reader's own.
	in       recordReader
	head     []byte // the start of the current record
	unread   bool   // Welcome has left that for Run
	greeting uint32 // the XID for Confirm

	tasks sync.WaitGroup // the closing of conn

	mu      *sync.Mutex // the engine's; it guards the rest, and the halves
	changed sync.Cond   // a call has been answered or has changed its phase, or the stream has failed
	due     sync.Cond   // the writer has something to do
	traffic *rpcwire.Traffic
	cause   error // of the stream's end
	signals []codec.RecordHeader
	writing bool // answers are on their way to conn
	calls   *callHalf
	serves  *serveHalf
}

func newStream(conn net.Conn, cfg Config) *Stream {
	limit := int64(cfg.State.MaxPayload) + rpcwire.CallOverhead + codec.RecordHeaderSize
	return &Stream{cfg: cfg, conn: conn, in: newRecordReader(conn, limit)}
}

// Bind gives the stream its lock, which guards traffic too. It comes before the halves are opened.
func (s *Stream) Bind(mu *sync.Mutex, traffic *rpcwire.Traffic) {
	s.mu, s.changed.L, s.due.L, s.traffic = mu, mu, mu, traffic
}

// Run carries the halves' calls until the stream fails. Then it calls ended under the lock, once
// the halves are detached, with the cause or with nil after a goodbye. It returns when conn is closed.
func (s *Stream) Run(ended func(cause error)) {
	written := make(chan struct{})
	go func() {
		defer close(written)
		s.Fail(s.write())
	}()
	s.Fail(s.read())
	<-written

	s.mu.Lock()
	if s.serves != nil {
		s.serves.detachLocked()
	}
	if s.calls != nil {
		s.calls.caller.DetachedLocked(rpcwire.Dropped)
	}
	if errors.Is(s.cause, errGoodbye) {
		ended(nil)
	} else {
		ended(s.cause)
	}
	s.mu.Unlock()
	s.tasks.Wait()
}

// Fail ends the stream, without waiting. A nil cause is a goodbye. The caller holds no lock.
func (s *Stream) Fail(cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.failLocked(cause)
}

func (s *Stream) failLocked(cause error) {
	if s.cause != nil {
		return
	}
	s.cause = cmp.Or(cause, errGoodbye)
	s.changed.Broadcast()
	s.due.Signal()
	s.tasks.Go(s.close)
}

// close may block. Its errors would add nothing to the cause.
func (s *Stream) close() {
	orderly := errors.Is(s.cause, errGoodbye) || errors.Is(s.cause, io.EOF)
	if s.cfg.Carrier != nil && (!orderly || !s.Connected()) { // Close would linger for the resume window
		_ = s.cfg.Carrier.Abort()
	}
	_ = s.conn.Close()
}

// PumpLocked implements [rpcwire.Wire].
func (s *Stream) PumpLocked() {
	if s.dueLocked() && (s.calls == nil || !s.calls.caller.CorkedLocked()) {
		s.due.Signal()
	}
}

// Wait implements [rpcwire.Wire].
func (*Stream) Wait(signal *link.Signal, cancel <-chan struct{}) { signal.Wait(nil, cancel) }

// Sleep implements [rpcwire.Wire].
func (*Stream) Sleep(signal *link.Signal, cancel <-chan struct{}) { signal.Wait(nil, cancel) }

// signalLocked queues a record that is only a header. Such records overtake calls and replies.
func (s *Stream) signalLocked(h codec.RecordHeader) {
	s.signals = append(s.signals, h)
	s.due.Signal()
}

func (s *Stream) noticeLocked(n codec.Notice) {
	s.signalLocked(codec.RecordHeader{Kind: codec.RecordNotice, XID: n.XID, Code: uint32(n.Kind)})
}

// Connected implements [rpcwire.CallWire].
func (s *Stream) Connected() bool { return s.cfg.Carrier == nil || s.cfg.Carrier.Connected() }
