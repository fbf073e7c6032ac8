package calls

import (
	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/bulk"
	"github.com/goxprt/xprt/internal/fifo"
	"github.com/goxprt/xprt/internal/quota"
)

// An exchange is what the two ends of a call have in common: a payload each way at a time. Those are the call, the
// messages of its stream if it has one, and the reply. The trunk's lock guards it.
type exchange struct {
	trunk  *Trunk
	id     uint32
	side   codec.CallFlags // on the frames that this end sends
	level  int
	stream *stream              // or nil
	node   fifo.Node[*exchange] // in one of the writer's queues
	waiter waiter               // the caller, or the handler while it waits for the call's payload

	out   outPayload
	in    inPayload
	grant grant
	offer bulk.Offer // of the payload that this end sends
}

// A source owns a payload that is being sent.
type source interface {
	// beginLocked fills in the payload's first frame, which is about to leave, and returns how many bytes need no grant.
	beginLocked(first *codec.CallFrame) (allowed int)
	// sentLocked is called when the payload's last byte has been taken.
	sentLocked()
}

// An outPayload is sent from where it is. It has no source while there is none.
type outPayload struct {
	source  source
	parts   [][]byte
	offset  int // of the next byte, in the first part
	size    int
	sent    int // bytes that have been sent, or skipped since they were pulled
	allowed int
	begun   bool
	offered bool         // only the receiver knows when it has all
	claim   *quota.Claim // is told of progress; may be nil
}

// skip passes over the next n bytes.
func (p *outPayload) skip(n int) {
	for p.sent, p.offset = p.sent+n, p.offset+n; len(p.parts) > 0 && p.offset > len(p.parts[0]); {
		p.parts, p.offset = p.parts[1:], p.offset-len(p.parts[0])
	}
}

// take appends the next n bytes to b.
func (p *outPayload) take(b []byte, n int) []byte {
	for p.sent += n; n > 0; {
		part := p.parts[0][p.offset:]
		if len(part) > n {
			p.offset += n
			return append(b, part[:n]...)
		}
		b, n = append(b, part...), n-len(part)
		p.parts, p.offset = p.parts[1:], 0
	}
	return b
}

// A sink owns a payload that is being received.
type sink interface {
	// arrivedLocked is called when the last expected byte has come.
	arrivedLocked()
}

// An inPayload is the bytes that are expected next. Those that its spans do not take are dropped.
type inPayload struct {
	sink  sink
	spans [2][]byte
	left  int
	claim *quota.Claim // is told of progress; may be nil
}

func (p *inPayload) put(b []byte) {
	p.left -= len(b)
	if p.claim != nil {
		p.claim.Moved(len(b))
	}
	for i := range p.spans {
		if span := p.spans[i]; len(span) > 0 {
			n := copy(span, b)
			p.spans[i], b = span[n:], b[n:]
		}
	}
}

// discard has the remaining bytes dropped as they come.
func (p *inPayload) discard() { p.spans, p.claim = [2][]byte{}, nil }

// expectLocked has the next bytes of the peer's payload go to first and then second.
func (x *exchange) expectLocked(to sink, first, second []byte, claim *quota.Claim) {
	x.in = inPayload{sink: to, spans: [2][]byte{first, second}, left: len(first) + len(second), claim: claim}
}

// sendControlLocked queues a frame about the call that has no payload.
func (x *exchange) sendControlLocked(kind codec.CallKind, count int) {
	x.trunk.sendControlLocked(codec.CallFrame{Kind: kind, Flags: x.side, ID: x.id, Count: uint32(count)})
}

// sendGrantLocked lets the peer send n bytes of its payload, from the offset at.
func (x *exchange) sendGrantLocked(at, n int) {
	x.trunk.sendControlLocked(codec.CallFrame{Kind: codec.KindGrant, Flags: x.side, ID: x.id, Size: uint32(at), Count: uint32(n)})
}

// stopSendingLocked drops the rest of the payload that is being sent.
func (x *exchange) stopSendingLocked() {
	x.node.Remove()
	x.out = outPayload{}
}

// stopReceivingLocked is the end of all input for the call.
func (x *exchange) stopReceivingLocked() {
	x.in = inPayload{}
	if r := &x.trunk.reader; r.target == x {
		r.target = nil
	}
}

func (x *exchange) class() int {
	if x.stream != nil {
		return streamClass
	}
	return x.level
}
