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

// receiver is a Session as a [direct.Receiver].
type receiver Session

func (r *receiver) Receive(p []byte) {
	s := (*Session)(r)
	if s.carrier.cipher == nil {
		s.receive(p)
	} else if err := s.carrier.cipher.decrypt(p, s.receive); err != nil {
		s.End(err)
	}
}

func (r *receiver) Changed() {
	s := (*Session)(r)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.writer.blocked = s.writer.blocked && s.carrier.room() < minRoom
	if l := s.carrier.link(); l == nil || l != s.carrier.lastLink || len(s.group.sessions) > 1 {
		s.group.rerouteLocked()
		s.countResendsLocked()
	}
	s.wakeWorkerLocked()
}

// countResendsLocked counts the client's calls that are under way when a link replaces another.
func (s *Session) countResendsLocked() {
	switch replaced := s.carrier.linkReplaced(); {
	case replaced && s.group.dialer:
		s.cfg.Counters.Resends.Add(uint64(len(s.calls)))
	case replaced:
		s.cfg.Counters.Resends.Add(uint64(len(s.served)))
	}
}

// Awaits leaves streams out, which may be idle for ever.
func (r *receiver) Awaits() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.unanswered > 0
}

func (r *receiver) InputEnded(err error) { (*Session)(r).End(err) }

func (s *Session) receive(p []byte) {
	if len(p) == 0 {
		return
	}
	s.cfg.Counters.Received.Add(uint64(len(p)))
	s.mu.Lock()
	defer s.mu.Unlock()
	s.unproven = false
	for len(p) > 0 && s.phase != ended {
		var err error
		if s.reader.left > 0 {
			p = s.takeBytesLocked(p)
		} else if p, err = s.takeHeaderLocked(p); err != nil {
			s.endLocked(err)
		}
	}
}

// takeBytesLocked takes what a frame carries off p, and returns the rest.
func (s *Session) takeBytesLocked(p []byte) []byte {
	r := &s.reader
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
func (s *Session) takeHeaderLocked(p []byte) ([]byte, error) {
	r := &s.reader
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
	x, err := s.dispatchLocked(&f)
	switch {
	case err != nil:
		return nil, err
	case x != nil && int(f.Length) > x.in.left:
		return nil, wire.Violation("it sends %d bytes of the call %d, and has room for %d", f.Length, f.ID, x.in.left)
	case len(s.writer.control) > s.maxControl():
		return nil, wire.Violation("it goes on sending, and does not read what it needs for that")
	}
	r.left, r.target = int(f.Length), x
	if x != nil {
		x.noteArrivalLocked()
	}
	return p[n-had:], nil
}

// dispatchLocked acts on a frame, and returns the exchange that takes its bytes, if any.
func (s *Session) dispatchLocked(f *codec.CallFrame) (*exchange, error) {
	switch f.Kind {
	case codec.KindCall:
		return s.takeCallLocked(f)
	case codec.KindReply:
		return s.takeReplyLocked(f)
	case codec.KindCancel:
		if call := s.served[f.ID]; call != nil {
			call.cancelLocked(f.Flags&codec.FlagExpired != 0)
		}
		return nil, nil
	case codec.KindFetched:
		return nil, s.takeFetchedLocked(f.ID)
	case codec.KindAllow, codec.KindRecall, codec.KindReturn:
		return nil, s.takeAllowanceLocked(f)
	case codec.KindGrant:
		if x := s.findLocked(f); x != nil {
			return nil, x.takeGrantLocked(int(f.Size), int(f.Count))
		}
		return nil, nil
	case codec.KindGoAway:
		return nil, s.leaveLocked()
	case codec.KindLastCall:
		if s.group.dialer || s.phase != warned {
			return nil, wire.Violation("it answers a farewell that was not made")
		}
		s.phase = draining
		return nil, nil
	}
	// A call's end crosses the frames that are on their way, so those for an unknown one are no fault.
	x := s.findLocked(f)
	switch {
	case f.Kind == codec.KindMessage:
		return s.takeMessageLocked(x, f)
	case x == nil, f.Kind == codec.KindPiece:
		return x, nil
	case x.stream == nil:
		return nil, wire.Violation("the call %d has no stream", f.ID)
	}
	return nil, x.stream.takeControlLocked(f)
}

func (s *Session) findLocked(f *codec.CallFrame) *exchange {
	if f.Flags&codec.FlagCallee != 0 {
		if call := s.calls[f.ID]; call != nil {
			return &call.exchange
		}
	} else if call := s.served[f.ID]; call != nil {
		// A reply that is on offer takes grants. A stream's never is, so such a grant was for its last message.
		if call.state != answered || f.Kind == codec.KindGrant && call.stream == nil {
			return &call.exchange
		}
	}
	return nil
}
