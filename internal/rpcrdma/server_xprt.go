package rpcrdma

import (
	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/sendctx"
)

// towardXprtClient is a server's policy towards an xprt client. Any malformed message ends the link.
type towardXprtClient struct {
	ch      *ServerChannel
	control control
	told    bool // that the server is closing
}

func (p *towardXprtClient) receive(msg []byte) error {
	x := newExchange()
	body, err := x.header.Parse(msg)
	switch proc := x.header.Proc; {
	case err != nil:
		return err
	case isControl(proc):
		x.recycle()
		return p.control.take(proc, body, p.heed)
	case proc == codec.ProcError || proc == codec.ProcOutcome:
		return ProtocolError("a client sent an answer")
	}
	p.ch.unanswered++
	x.Cancelled = x.header.Proc == codec.ProcAbandon
	return p.ch.service.SlotCallLocked(x, x.inline(body))
}

func (p *towardXprtClient) heed(n codec.Notice) {
	if n.Kind == codec.NoticeBye {
		p.ch.session.MarkFinished()
	} else {
		p.ch.service.NoticeLocked(n)
	}
}

func (p *towardXprtClient) due() bool { return p.control.due() }

func (p *towardXprtClient) add(batch *sendctx.Ring) {
	p.control.add(&p.ch.channel, batch, p.appendNotices)
}

func (p *towardXprtClient) appendNotices(msg []byte) []byte {
	if !p.ch.server.Closing.Load() {
		return msg
	}
	p.told = true
	return codec.Notice{Kind: codec.NoticeClosing}.Append(msg)
}

func (p *towardXprtClient) tick(ping bool) { p.control.wanted = p.control.wanted || ping }

func (*towardXprtClient) fault(x *Exchange, fault codec.Fault, text []byte) {
	h := &x.header
	h.Proc, h.Fault, h.Detail, x.body = codec.ProcOutcome, fault, [2]uint32{}, text
}

func (*towardXprtClient) resendsAfter(error) bool { return false }

func (p *towardXprtClient) announceClosing() bool {
	p.control.wanted = p.control.wanted || !p.told
	return true
}
