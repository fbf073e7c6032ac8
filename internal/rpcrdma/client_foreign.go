package rpcrdma

import (
	"errors"
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/rpcwire"
	"github.com/goxprt/xprt/sendctx"
)

var errUnanswered = errors.New("a call went unanswered for Config.ResendTimeout")

// towardForeignServer is a client's policy towards a server that is not xprt. Each reply grants the
// credits anew, and what cannot be used is dropped, as RFC 8166 says.
//
// A link opens with a greeting, a NULL call whose answer brings the first grant. A real call in its
// place could be slow, or a resend that the server ignores, and would hold up all the others.
type towardForeignServer struct {
	ch        *ClientChannel
	greeting  uint32      // its XID
	greetedAt time.Time   // zero until it is sent
	sentAt    []time.Time // of each slot's call
}

func (p *towardForeignServer) receive(msg []byte) error {
	h := &p.ch.header
	body, err := h.Parse(msg)
	backchannel := h.Proc == codec.ProcMsg && codec.IsCall(body)
	if err == nil && !h.Extended() && h.Fault <= codec.FaultChunk && !backchannel {
		p.takeReply(h, body)
	}
	return nil
}

func (p *towardForeignServer) takeReply(h *codec.RDMAHeader, body []byte) {
	ch := p.ch
	credits := int(max(1, min(h.Credits, uint32(ch.backed))))
	if ch.credits == 0 && !p.greetedAt.IsZero() && h.XID == p.greeting {
		ch.credits = credits
		return
	}
	for _, call := range ch.sent {
		if call != nil && call.XID == h.XID {
			ch.credits = credits
			ch.answerLocked(call, body)
			return
		}
	}
}

func (p *towardForeignServer) due() bool {
	return p.greetedAt.IsZero() && p.ch.caller.WaitingLocked() != nil
}

func (p *towardForeignServer) add(batch *sendctx.Ring) {
	ch := p.ch
	p.greeting, p.greetedAt = ch.caller.NewXIDLocked(), time.Now()
	ch.link.RequestTick()
	proc := ch.caller.WaitingLocked().Proc
	h := codec.CallHeader{XID: p.greeting, RPCVersion: codec.RPCVersion, Program: proc.Program, Version: proc.Version}
	ch.send(batch, h.Append(ch.stage(batch, p.greeting, codec.ProcMsg)))
}

// tick drops a link on which a call is overdue: RFC 8166 resends only on a new one.
func (p *towardForeignServer) tick(bool) {
	ch := p.ch
	var oldest time.Time
	if ch.credits == 0 {
		oldest = p.greetedAt
	}
	for _, call := range ch.sent {
		if call != nil && (oldest.IsZero() || p.sentAt[call.Slot].Before(oldest)) {
			oldest = p.sentAt[call.Slot]
		}
	}
	switch {
	case oldest.IsZero() || ch.client.ResendTimeout < 0:
	case time.Since(oldest) >= ch.client.ResendTimeout:
		ch.link.Fail(errUnanswered)
	default:
		ch.link.RequestTick()
	}
}

func (*towardForeignServer) allowance(call *rpcwire.Call) (reply, header int) {
	return codec.MaxReplyHeader + call.MaxResults, 0
}

func (p *towardForeignServer) sending(call *rpcwire.Call) (timeout uint64) {
	p.sentAt[call.Slot] = time.Now()
	p.ch.link.RequestTick()
	return 0
}

func (*towardForeignServer) notify(codec.Notice) {}

func (*towardForeignServer) owed() bool { return false }
