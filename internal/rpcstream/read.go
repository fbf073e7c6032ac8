package rpcstream

import (
	"encoding/binary"
	"errors"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/rpcwire"
)

// read takes records until the stream fails.
func (s *Stream) read() error {
	for {
		var err error
		if !s.unread {
			err = s.readHead()
		}
		s.unread = false
		switch {
		case errors.Is(err, errOversize) && s.calls != nil:
			err = s.refuseReply(err)
		case err != nil:
		case !s.Foreign:
			err = s.takeExtended()
		case s.calls != nil:
			err = s.calls.takePlain()
		default:
			err = s.serves.takePlain()
		}
		if err != nil {
			return err
		}
	}
}

// readHead starts the next record, and reads up to headSize bytes of it.
func (s *Stream) readHead() (err error) {
	s.head = s.head[:0]
	if err = s.in.begin(); err == nil {
		s.head, err = s.in.appendUpTo(s.head, headSize)
	}
	return err
}

// refuseReply fails the call that an oversized record answers. Any other such record ends the stream.
func (s *Stream) refuseReply(oversize error) error {
	const plainStart = 8 // the XID and the direction
	need := codec.RecordHeaderSize
	if s.Foreign {
		need = plainStart
	}
	for len(s.head) < need {
		var err error
		if s.head, err = s.in.appendUpTo(s.head, need); s.in.ended() || err != nil && !errors.Is(err, errOversize) {
			return oversize
		}
	}
	if s.Foreign {
		return s.calls.refuse(binary.BigEndian.Uint32(s.head), oversize)
	}
	if h, _, err := codec.ParseRecordHeader(s.head); err == nil && h.Kind == codec.RecordReply {
		return s.calls.refuse(h.XID, oversize)
	}
	return oversize
}

// takeExtended passes an xprt peer's record to the half that it is for.
func (s *Stream) takeExtended() error {
	h, body, err := codec.ParseRecordHeader(s.head)
	switch {
	case err != nil:
		return err
	case h.Kind == codec.RecordBody && s.serves != nil:
		return s.serves.takeBody(h.XID, body)
	case h.Kind == codec.RecordReply && s.calls != nil:
		return s.calls.takeReply(h, body)
	case !s.in.ended():
		return rpcwire.ProtocolError("a record of kind %d is over %d bytes", h.Kind, headSize)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.traffic.Received += uint64(len(s.head))
	switch forServer := isForServer(h); {
	case forServer && s.serves != nil:
		return s.serves.takeLocked(h, body)
	case !forServer && s.calls != nil:
		return s.calls.takeLocked(h, body)
	case h.Kind == codec.RecordNotice: // of a kind that a later release has
		return nil
	}
	return rpcwire.ProtocolError("a record of kind %d goes the wrong way", h.Kind)
}

func isForServer(h codec.RecordHeader) bool {
	if h.Kind == codec.RecordNotice {
		kind := codec.NoticeKind(h.Code)
		return kind == codec.NoticeCancel || kind == codec.NoticeDeadline
	}
	return h.Kind == codec.RecordCall || h.Kind == codec.RecordAnnounce || h.Kind == codec.RecordBody
}
