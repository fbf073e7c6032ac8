package calls

import (
	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/wire"
)

// A reader cuts the input into frames, wherever that is split.
type reader struct {
	partial []byte    // the start of a frame
	left    int       // how many of the last frame's bytes have yet to come
	target  *exchange // takes those bytes; nil to drop them
}

// receiver is a Trunk as a [rawconn.Receiver].
type receiver Trunk

func (r *receiver) Receive(p []byte) {
	t := (*Trunk)(r)
	if t.carrier.cipher == nil {
		t.receive(p)
	} else if err := t.carrier.cipher.decrypt(p, t.receive); err != nil {
		t.End(err)
	}
}

func (r *receiver) Changed() {
	t := (*Trunk)(r)
	t.mu.Lock()
	defer t.mu.Unlock()
	t.writer.blocked = t.writer.blocked && t.carrier.room() < minRoom
	if l := t.carrier.link(); l == nil || l != t.carrier.lastLink || len(t.group.trunks) > 1 {
		t.group.rerouteLocked()
		t.countResendsLocked()
	}
	t.wakeWorkerLocked()
}

// countResendsLocked counts the client's calls that are under way when a link replaces another.
func (t *Trunk) countResendsLocked() {
	switch replaced := t.carrier.linkReplaced(); {
	case replaced && t.group.dialer:
		t.cfg.Counters.Resends.Add(uint64(len(t.calls)))
	case replaced:
		t.cfg.Counters.Resends.Add(uint64(len(t.served)))
	}
}

// Awaits leaves streams out, which may be idle for ever.
func (r *receiver) Awaits() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.unanswered > 0
}

func (r *receiver) InputEnded(err error) { (*Trunk)(r).End(err) }

func (t *Trunk) receive(p []byte) {
	if len(p) == 0 {
		return
	}
	t.cfg.Counters.Received.Add(uint64(len(p)))
	t.mu.Lock()
	defer t.mu.Unlock()
	t.unproven = false
	for len(p) > 0 && t.phase != ended {
		var err error
		if t.reader.left > 0 {
			p = t.takeBytesLocked(p)
		} else if p, err = t.takeHeaderLocked(p); err != nil {
			t.endLocked(err)
		}
	}
}

// takeBytesLocked takes what a frame carries off p, and returns the rest.
func (t *Trunk) takeBytesLocked(p []byte) []byte {
	r := &t.reader
	n := min(len(p), r.left)
	r.left -= n
	if x := r.target; x != nil {
		x.in.put(p[:n])
		x.noteArrivalLocked()
	}
	return p[n:]
}

func (x *exchange) noteArrivalLocked() {
	if to := x.in.sink; to != nil && x.in.left == 0 {
		x.stopReceivingLocked()
		to.arrivedLocked()
	}
}

// takeHeaderLocked takes a frame, or part of one, off p and returns the rest.
func (t *Trunk) takeHeaderLocked(p []byte) ([]byte, error) {
	r := &t.reader
	header, had := p, len(r.partial)
	if had > 0 {
		r.partial = append(r.partial, p[:min(len(p), codec.MaxCallFrame-had)]...)
		header = r.partial
	}
	var f codec.CallFrame
	n, err := f.Parse(header)
	if n == 0 {
		r.partial = append(r.partial[:0], header...)
		return nil, err
	}
	r.partial = r.partial[:0]
	x, err := t.dispatchLocked(&f)
	switch {
	case err != nil:
		return nil, err
	case x != nil && int(f.Length) > x.in.left:
		return nil, wire.Violation("it sends %d bytes of the call %d, and has room for %d", f.Length, f.ID, x.in.left)
	case len(t.writer.control) > t.maxControl():
		return nil, wire.Violation("it goes on sending, and does not read what it needs for that")
	}
	r.left, r.target = int(f.Length), x
	if x != nil {
		x.noteArrivalLocked()
	}
	return p[n-had:], nil
}

// dispatchLocked acts on a frame, and returns the exchange that takes its bytes, if any.
func (t *Trunk) dispatchLocked(f *codec.CallFrame) (*exchange, error) {
	switch f.Kind {
	case codec.KindCall:
		return t.takeCallLocked(f)
	case codec.KindReply:
		return t.takeReplyLocked(f)
	case codec.KindCancel:
		if call := t.served[f.ID]; call != nil {
			call.cancelLocked(f.Flags&codec.FlagExpired != 0)
		}
		return nil, nil
	case codec.KindFetched:
		return nil, t.takeFetchedLocked(f.ID)
	case codec.KindAllow, codec.KindRecall, codec.KindReturn:
		return nil, t.takeAllowanceLocked(f)
	case codec.KindGrant:
		if x := t.findLocked(f); x != nil {
			return nil, x.takeGrantLocked(int(f.Size), int(f.Count))
		}
		return nil, nil
	case codec.KindGoAway:
		return nil, t.leaveLocked()
	case codec.KindLastCall:
		if t.group.dialer || t.phase != goAwaySent {
			return nil, wire.Violation("it answers a go-away that was not sent")
		}
		t.phase = finishing
		return nil, nil
	}
	// A call's end crosses the frames that are on their way, so those for an unknown one are no fault.
	x := t.findLocked(f)
	switch {
	case f.Kind == codec.KindMessage:
		return t.takeMessageLocked(x, f)
	case x == nil, f.Kind == codec.KindPiece:
		return x, nil
	case x.stream == nil:
		return nil, wire.Violation("the call %d has no stream", f.ID)
	}
	return nil, x.stream.takeControlLocked(f)
}

func (t *Trunk) findLocked(f *codec.CallFrame) *exchange {
	if f.Flags&codec.FlagCallee != 0 {
		if call := t.calls[f.ID]; call != nil {
			return &call.exchange
		}
	} else if call := t.served[f.ID]; call != nil {
		// A reply that is on offer takes grants. A stream's never is, so such a grant was for its last message.
		if call.state != answered || f.Kind == codec.KindGrant && call.stream == nil {
			return &call.exchange
		}
	}
	return nil
}
