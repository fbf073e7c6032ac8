package rpcrdma

import (
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/internal/resume"
	"github.com/goxprt/xprt/internal/rpcwire"
	"github.com/goxprt/xprt/sendctx"
	"github.com/goxprt/xprt/verbs"
)

const (
	// slowestRate is the bytes a second below which a transfer may count as stalled.
	slowestRate = 1 << 20
	// maxRequest is the largest Read or Write that every device takes: bnxt_re takes no more.
	maxRequest = 1 << 30
)

var (
	errStalled   = errors.New("an RDMA transfer made no progress for Config.PeerTimeout")
	errCancelled = errors.New("the client has given up the call")
)

// A transfer is the RDMA Reads or Writes of an exchange or an access. A goroutine pins the memory, waits while they
// run and lets go of it, so memory is pinned only while it moves.
type transfer struct {
	signal link.Signal
	wrs    []verbs.SendWR

	mu          *sync.Mutex // the channel's; it guards the rest
	posted      int         // of wrs
	outstanding int         // completions to come
	failed      bool
}

// appendRequests appends the Reads or Writes that move buf from or to a segment.
func appendRequests(wrs []verbs.SendWR, op verbs.Opcode, buf []byte, lkey uint32, s codec.Segment) []verbs.SendWR {
	for piece := range slices.Chunk(buf, maxRequest) {
		wrs = append(wrs, verbs.SendWR{Op: op, Buf: piece, LKey: lkey, RKey: s.Handle, RemoteAddr: s.Offset})
		s.Offset += uint64(len(piece))
	}
	return wrs
}

func (t *transfer) unposted() bool { return t.posted < len(t.wrs) }

// addTo adds the work requests that fit, each with a completion of its own. A later one does not show
// that a Read's data has arrived, nor on siw that an unsignalled Write's source is free: TCP goes on
// sending from those very pages.
func (t *transfer) addTo(batch *sendctx.Ring) {
	wrs := t.wrs[t.posted:]
	wrs = wrs[:min(len(wrs), batch.Room())]
	for _, wr := range wrs {
		batch.Add(wr, t)
	}
	t.posted += len(wrs)
	t.outstanding += len(wrs)
}

// Completed implements [sendctx.Completer].
func (t *transfer) Completed(err error) {
	mu := t.mu
	mu.Lock()
	defer mu.Unlock()
	t.failed = t.failed || err != nil
	t.outstanding--
	if t.outstanding == 0 {
		t.signal.Notify()
	}
}

func (t *transfer) reset() {
	clear(t.wrs)
	t.wrs, t.mu, t.posted, t.failed = t.wrs[:0], nil, 0, false
}

// pin registers claims. An error other than the limit on locked memory takes the link down, so that
// the client tries again on another.
func (ch *ServerChannel) pin(arena *region.Arena, claims []region.Claim) error {
	err := arena.Pin(&ch.pinned, claims, nil, ch.link.Done())
	if err != nil && !errors.Is(err, mem.ErrLimit) {
		ch.link.Fail(err)
	}
	return err
}

// excuse returns the answer to a call whose transfer got no memory, or drops the link and returns nil.
func (ch *ServerChannel) excuse(x *exchange, outcome string, shortage error) *rpcwire.Reply {
	text := outcome + ": " + shortage.Error()
	switch {
	case ch.policy.resendsAfter(shortage):
		ch.link.Fail(shortage)
		return nil
	case errors.Is(shortage, region.ErrNoMapping):
		return rpcwire.Failure(x.XID, text)
	}
	return rpcwire.Refusal(codec.FaultMemory, text)
}

// move posts x's work requests, and after Writes the answer. When it returns the device owns none of
// their memory. After any error but errCancelled the link has failed. The caller holds no lock.
func (ch *ServerChannel) move(x *exchange, phase phase) error {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	t := &x.transfer
	defer t.reset()
	switch {
	case x.Cancelled:
		return errCancelled
	case ch.state == closed:
		return sendctx.ErrFlushed
	case len(t.wrs) == 0: // every Read segment is empty
		return nil
	}
	size := 0
	for i := range t.wrs {
		size += len(t.wrs[i].Buf)
	}
	if phase == writing {
		ch.countSent(uint64(size))
	}
	x.phase, t.mu = phase, ch.mu
	ch.transfers.begin(ch.link, size)
	ch.outbox.Push(x)
	ch.PumpLocked()
	for x.phase != idle || t.outstanding > 0 {
		t.signal.Reset()
		ch.mu.Unlock()
		t.signal.Wait(ch.link, nil)
		ch.mu.Lock()
	}
	ch.transfers.end()
	if t.unposted() || t.failed {
		ch.link.Fail(sendctx.ErrFlushed) // its poller may not have got that far
		return sendctx.ErrFlushed
	}
	if phase == reading {
		ch.countReceived(uint64(size + codec.Pad(size)))
	}
	return nil
}

// A transferWatch drops a link on which transfers hold pinned memory and none ends, as when the
// client posts no receive. Keepalives do not show that.
type transferWatch struct {
	running int
	movedAt time.Time // when one last ended, or the first began
	largest int       // in bytes
}

func (w *transferWatch) begin(l *link.Link, size int) {
	if w.running == 0 {
		w.movedAt, w.largest = time.Now(), 0
	}
	w.running++
	w.largest = max(w.largest, size)
	l.RequestTick()
}

func (w *transferWatch) end() {
	w.running--
	w.movedAt = time.Now()
}

func (w *transferWatch) tick(l *link.Link, cfg *resume.Config) {
	switch {
	case w.running == 0 || cfg.KeepAlive < 0:
	case time.Since(w.movedAt)-time.Duration(w.largest/slowestRate)*time.Second > cfg.PeerTimeout:
		l.Fail(errStalled)
	default:
		l.RequestTick()
	}
}
