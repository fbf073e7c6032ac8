// Package bulk moves data between xprt peers by RDMA Read and Write, beside the byte stream of a Conn.
//
// Memory that a peer may reach is an [Export]: a user's, or a payload on offer. It is opened a segment at a time,
// each by a key that belongs to one link and opens that range to that peer alone. A Read can be repeated, so after
// a link's loss the peer asks for a new key and goes on.
//
// Nothing here waits for pinned memory. Whatever gets no key fails with [ErrNoKey], and travels as frames instead.
package bulk

import (
	"errors"
	"sync"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/fifo"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/quota"
	"github.com/goxprt/xprt/internal/rawconn"
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/internal/wire"
	"github.com/goxprt/xprt/sendctx"
)

const (
	// MaxKeys is how many keys a peer holds on one link. Its issuer allows as many again that it is revoking.
	MaxKeys = 4096
	// RecallGrace is how long a peer has to return a key, before its link is dropped to the same effect.
	RecallGrace = time.Second
	// cancelGrace is how long a caller that has given up waits for the device or the peer to be done with its memory.
	cancelGrace = 100 * time.Millisecond
)

// ErrNoKey means that the memory can be reached only by frames, for now.
var ErrNoKey = errors.New("no key can be had")

// Config is one side's settings for an [Endpoint].
type Config struct {
	// Trusted opens memory even where the device cannot confine a key to one peer.
	Trusted bool
	// Find returns the user's export that h names, or why there is none. It may be nil, and must not block.
	Find func(h codec.Handle) (*Export, codec.ExportStatus)
	// Account is charged for the memory that data is copied through.
	Account *quota.Account
	// PeerTimeout is how long the peer may hold a key to an offer and pull nothing. With 0 it may for ever.
	PeerTimeout time.Duration
	Counters    *wire.Counters
}

// An Endpoint is one side's transfers on a Conn, through all its links.
type Endpoint struct {
	cfg     Config
	conn    rawconn.Conn
	owner   uint64        // marks the blocks and memory windows that hold this peer's data
	pulling chan struct{} // a semaphore that counts the segments being pulled

	// mu comes after the Conn's lock, and before an Export's. Completion handlers take it, so nothing waits,
	// registers or posts under it. It guards the channels too.
	mu        sync.Mutex
	current   *channel // nil between links
	closed    bool
	offers    map[uint64]*Export // by serial
	lastOffer uint32
	transfers fifo.List[*transfer] // all that are in progress
}

var owners atomic.Uint64

// New returns the endpoint on conn. Call it before the peer can know of any memory.
func New(conn rawconn.Conn, cfg Config) *Endpoint {
	e := &Endpoint{cfg: cfg, conn: conn, owner: 1<<63 | owners.Inc(), pulling: make(chan struct{}, maxPulling)}
	conn.SetSideband(e.attach)
	return e
}

// Close ends the transfers in progress with [net.ErrClosed], and refuses more. It does not wait. Keys end with the link.
// e may be nil.
func (e *Endpoint) Close() {
	if e == nil {
		return
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.closed = true
	e.wakeAllLocked()
}

func (e *Endpoint) wakeAllLocked() {
	for t := range e.transfers.All {
		t.signal.Notify()
	}
}

// unlockAndPost sends what has been queued.
func (e *Endpoint) unlockAndPost() {
	due := e.current != nil && e.current.due.Load()
	e.mu.Unlock()
	if due {
		e.conn.Pump()
	}
}

// A channel is an endpoint's state on one link. It implements [rawconn.Sideband].
type channel struct {
	*Endpoint
	link   *link.Link
	memory region.ArenaRef
	usable bool // the link carries Reads, and either memory windows confine keys to the peer or it is trusted
	window int  // the most bytes of Reads and Writes in progress: twice the Conn's first window; see burstDueLocked
	due    atomic.Bool

	heard          bool // the peer has sent a notice
	lost           bool
	windows        fifo.Queue[windowRequest] // they go first, so that a memory window is bound before the peer hears of it
	messages       []byte
	toPost         fifo.List[*transfer]
	inFlight       int // bytes of Reads and Writes in progress
	writeLimit     int // the most bytes of Writes in progress: what the path carries in a progressInterval
	waiting        int // how many transfers are using the link
	sent, received uint64

	issuer
	keyring
}

func (e *Endpoint) attach(l *link.Link, carriesReads bool, window int) rawconn.Sideband {
	ch := &channel{Endpoint: e, link: l, window: 2 * window, writeLimit: minWriteLimit}
	ch.memory.Link = l
	ch.usable = carriesReads && (l.Domain().Attr.Windows || e.cfg.Trusted)
	e.mu.Lock()
	defer e.mu.Unlock()
	e.current = ch
	e.wakeAllLocked()
	return ch
}

// Close implements [rawconn.Sideband].
func (ch *channel) Close() {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	ch.lost, ch.current = true, nil
	ch.loseKeysLocked()
	ch.memory.Close()
	ch.wakeAllLocked()
}

// Due implements [rawconn.Sideband].
func (ch *channel) Due() bool { return ch.due.Load() }

func (ch *channel) noteDueLocked() {
	ch.due.Store(ch.windows.Len() > 0 || len(ch.messages) > 0 || ch.burstDueLocked())
}

func (ch *channel) tellLocked(m codec.KeyMessage) {
	if !ch.lost {
		ch.messages = m.Append(ch.messages)
		ch.due.Store(true)
	}
}

// Fill implements [rawconn.Sideband]. It leaves room for a frame.
func (ch *channel) Fill(batch *sendctx.Ring) (added bool, noticeBytes int) {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	defer ch.noteDueLocked()
	for ; batch.Room() > 1 && ch.windows.Len() > 0; added = true {
		next := ch.windows.Pop()
		batch.Add(next.wr, next.done)
	}
	for burst := ch.burstDueLocked(); burst && batch.Room() > 1 && ch.mayPostLocked(); added = true {
		ch.toPost.Peek().addNextLocked(batch)
	}
	if ch.windows.Len() > 0 {
		return added, 0
	}
	return added, len(ch.messages)
}

// Notices implements [rawconn.Sideband].
func (ch *channel) Notices(buf []byte) int {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	n := copy(buf[:len(buf)/codec.KeyMessageSize*codec.KeyMessageSize], ch.messages)
	ch.messages = ch.messages[:copy(ch.messages, ch.messages[n:])]
	ch.noteDueLocked()
	return n
}

// Take implements [rawconn.Sideband].
func (ch *channel) Take(notices []byte) (err error) {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	if !ch.heard {
		ch.heard = true
		ch.wakeAllLocked()
	}
	for len(notices) > 0 && err == nil {
		var m codec.KeyMessage
		m, notices, err = codec.ParseKeyMessage(notices)
		switch {
		case err != nil:
		case len(ch.messages) > 8*MaxKeys*codec.KeyMessageSize:
			err = wire.Violation("it asks for keys and takes no answers")
		case m.Action == codec.KeyAsk:
			ch.takeAskLocked(m.KeyName)
		case m.Action == codec.KeyReturn:
			ch.takeReturnLocked(&m)
		case m.Action == codec.KeyProgress:
			ch.takeProgressLocked(&m)
		default:
			err = ch.takeAnswerLocked(&m)
		}
	}
	return err
}

// Owed implements [rawconn.Sideband].
func (ch *channel) Owed() (owed bool, bytes int) {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	if ch.offered > 0 { // the answers to the peer's Reads go ahead of a ping
		bytes = ch.window
	}
	return ch.waiting > 0, bytes + ch.inFlight
}

// Traffic implements [rawconn.Sideband].
func (ch *channel) Traffic() (sent, received uint64) {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	return ch.sent, ch.received
}

// countLocked counts n bytes of bulk data. The side that posts counts each Read or Write as it completes. The owner of
// an offer sees none of those, and counts a segment when its key comes back used.
func (ch *channel) countLocked(n int, out bool) {
	if out {
		ch.sent += uint64(n)
		ch.cfg.Counters.Sent.Add(uint64(n))
	} else {
		ch.received += uint64(n)
		ch.cfg.Counters.Received.Add(uint64(n))
	}
}
