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

// A transfer is the RDMA Reads or Writes of an exchange or an access. Their memory is pinned only while they run.
type transfer struct {
	wrs   []verbs.SendWR
	owner interface{ settledLocked() } // is told when no completion is to come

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

func (t *transfer) size() (n int) {
	for i := range t.wrs {
		n += len(t.wrs[i].Buf)
	}
	return n
}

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
		t.owner.settledLocked()
	}
}

func (t *transfer) reset() {
	clear(t.wrs)
	t.wrs, t.mu, t.posted, t.failed = t.wrs[:0], nil, 0, false
}

// pin registers x's claims, until endLocked. An error other than the limit on locked memory takes the link
// down, so that the client tries again on another.
func (ch *ServerChannel) pin(x *exchange, claims ...region.Claim) error {
	x.claims = append(x.room[:0], claims...)
	err := x.arena.Pin(&ch.pinned, x.claims, nil, ch.link.Done())
	if err != nil {
		x.claims = nil
	}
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

// beginLocked queues x's work requests, and after Writes the answer. It reports whether it has. Either way
// endLocked follows.
func (ch *ServerChannel) beginLocked(x *exchange, phase phase) (moving bool) {
	t := &x.transfer
	switch {
	case x.Cancelled:
		x.err = errCancelled
		return false
	case ch.state == closed:
		x.err = sendctx.ErrFlushed
		return false
	case len(t.wrs) == 0: // every Read segment is empty
		return false
	}
	if phase == writing {
		ch.countSent(uint64(t.size()))
	}
	x.phase, x.queued, t.mu, t.owner = phase, true, ch.mu, x
	ch.transfers.begin(ch.link, t.size())
	ch.outbox.Push(x)
	return true
}

// endLocked lets go of x's memory, which the device has done with. After errCancelled and the errors of
// pin the link may still be up. It releases the lock meanwhile.
func (ch *ServerChannel) endLocked(x *exchange) error {
	t, err := &x.transfer, x.err
	if x.phase != idle {
		ch.transfers.end()
		if t.unposted() || t.failed {
			err = sendctx.ErrFlushed
			ch.link.Fail(err) // its poller may not have got that far
		} else if x.phase == reading {
			ch.countReceived(uint64(t.size() + codec.Pad(t.size())))
		}
	}
	t.reset()
	x.phase, x.err = idle, nil
	if x.arena != nil {
		ch.mu.Unlock()
		x.arena.Unpin(x.claims)
		x.copied.Release()
		ch.memory.Release()
		x.arena, x.claims, x.copied, x.room = nil, nil, nil, [2]region.Claim{}
		ch.mu.Lock()
	}
	return err
}

// A transferWatch drops a link on which transfers hold pinned memory and none ends, as when the
// client posts no receive. Keepalives do not show that.
type transferWatch struct {
	running int
	moved   bool      // one has ended, or the first has begun, since the last tick
	movedAt time.Time // the last tick that found it so
	largest int       // in bytes
}

func (w *transferWatch) begin(l *link.Link, size int) {
	if w.running == 0 {
		w.moved, w.largest = true, 0
	}
	w.running++
	w.largest = max(w.largest, size)
	l.RequestTick()
}

func (w *transferWatch) end() {
	w.running--
	w.moved = true
}

func (w *transferWatch) tick(l *link.Link, cfg *resume.Config) {
	if w.moved {
		w.moved, w.movedAt = false, time.Now()
	}
	switch {
	case w.running == 0 || cfg.KeepAlive < 0:
	case time.Since(w.movedAt)-time.Duration(w.largest/slowestRate)*time.Second > cfg.PeerTimeout:
		l.Fail(errStalled)
	default:
		l.RequestTick()
	}
}
