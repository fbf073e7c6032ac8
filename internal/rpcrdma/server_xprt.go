package rpcrdma

import (
	"slices"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/rpcwire"
	"github.com/goxprt/xprt/sendctx"
)

// towardXprtClient is a server's policy towards an xprt client. Any malformed message ends the link.
type towardXprtClient struct {
	ch      *ServerChannel
	control control
	told    bool           // that the server is closing
	recall  bool           // the client is to be asked for its spare receives
	notices []codec.Notice // yet to be sent; at most one for each slot
}

func (p *towardXprtClient) receive(msg []byte) error {
	x := newExchange()
	body, err := x.header.Parse(msg)
	switch proc := x.header.Proc; {
	case err != nil:
		return err
	case p.ch.isControl(proc):
		x.recycle()
		return p.control.take(proc, body, p)
	case proc == codec.ProcError || proc == codec.ProcOutcome || proc > codec.ProcAck:
		return rpcwire.ProtocolError("a message of the kind %#x is not a call", proc)
	case p.ch.backward && (x.header.Proc == codec.ProcNoMsg || len(x.header.Reads)+len(x.header.Writes) > 0 || x.header.HasReply):
		return rpcwire.ProtocolError("a callback has chunks")
	}
	p.ch.unanswered++
	return p.ch.service.SlotCallLocked(&x.Exchange, x.describe(body))
}

func (p *towardXprtClient) heed(n codec.Notice) {
	switch {
	case n.Kind == codec.NoticeBye && !p.ch.backward:
		p.ch.session.MarkFinished()
		p.ch.service.NoticeLocked(n)
	case (n.Kind == codec.NoticeStarved || n.Kind == codec.NoticeReturn) && p.ch.lender != nil:
		p.ch.lender.heed(n)
	default:
		if p.ch.backward {
			p.ch.parts.heed(n)
		}
		p.ch.service.NoticeLocked(n)
	}
}

func (p *towardXprtClient) heedKey(n codec.KeyNotice) error { return p.ch.keys.heed(n) }

func (p *towardXprtClient) due() bool { return p.control.due() }

func (p *towardXprtClient) add(batch *sendctx.Ring) {
	p.control.add(&p.ch.channel, batch, p.appendNotices)
}

func (p *towardXprtClient) appendNotices(msg []byte) []byte {
	if p.ch.server.Closing.Load() {
		p.told = true
		msg = codec.Notice{Kind: codec.NoticeClosing}.Append(msg)
	}
	if p.recall {
		p.recall = false
		msg = codec.Notice{Kind: codec.NoticeRecall}.Append(msg)
	}
	n := min(len(p.notices), (p.ch.sendLimit-len(msg))/codec.NoticeSize)
	for _, notice := range p.notices[:n] {
		msg = notice.Append(msg)
	}
	p.notices = slices.Delete(p.notices, 0, n)
	p.control.wanted = len(p.notices) > 0
	return msg
}

func (p *towardXprtClient) notify(n codec.Notice) {
	p.notices = slices.DeleteFunc(p.notices, func(old codec.Notice) bool { return codec.XIDSlot(old.XID) == codec.XIDSlot(n.XID) })
	p.notices = append(p.notices, n)
	p.control.wanted = true
}

func (p *towardXprtClient) tick(ping bool) {
	p.recall = p.ch.lender.tick()
	p.control.wanted = p.control.wanted || ping || p.recall
}

func (*towardXprtClient) fault(x *exchange, fault codec.Fault, text []byte) {
	h := &x.header
	h.Proc, h.Fault, h.Detail, x.body = codec.ProcOutcome, fault, [2]uint32{}, text
}

func (*towardXprtClient) resendsAfter(error) bool { return false }

func (p *towardXprtClient) announceClosing() bool {
	p.control.wanted = p.control.wanted || !p.told
	return true
}
