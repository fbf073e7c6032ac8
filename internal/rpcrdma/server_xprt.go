package rpcrdma

import (
	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/sendctx"
)

// xprtClient is a server's policy towards an xprt client. Any malformed message ends the link.
type xprtClient struct {
	ch      *ServerChannel
	control control
	told    bool // that the server is closing
}

func (p *xprtClient) receive(msg []byte) error {
	x := newExchange()
	body, err := parseHeader(&x.header, msg)
	switch proc := x.header.Proc; {
	case err != nil:
		return err
	case isControl(proc):
		x.recycle()
		return p.control.take(proc, body, p.heed)
	case proc == codec.ProcError || proc == codec.ProcOutcome:
		return ProtocolError("a client sent an answer")
	}
	p.ch.owed++
	x.Cancelled = x.header.Proc == codec.ProcAbandon
	return p.ch.service.SlotCallLocked(x, x.inline(body))
}

func (p *xprtClient) heed(n codec.Notice) {
	if n.Kind == codec.NoticeBye {
		p.ch.session.MarkFinished()
	} else {
		p.ch.service.NoticeLocked(n)
	}
}

func (p *xprtClient) due() bool { return p.control.due() }

func (p *xprtClient) add(batch *sendctx.Ring) { p.control.add(&p.ch.channel, batch, p.appendNotices) }

func (p *xprtClient) appendNotices(msg []byte) []byte {
	if !p.ch.server.Closing.Load() {
		return msg
	}
	p.told = true
	return codec.Notice{Kind: codec.NoticeClosing}.Append(msg)
}

func (p *xprtClient) tick(ping bool) { p.control.wanted = p.control.wanted || ping }

func (*xprtClient) fault(x *Exchange, fault codec.Fault, text []byte) {
	h := &x.header
	h.Proc, h.Fault, h.Detail, x.body = codec.ProcOutcome, fault, [2]uint32{}, text
}

func (*xprtClient) resendsAfter(error) bool { return false }

func (p *xprtClient) announceClosing() bool {
	p.control.wanted = p.control.wanted || !p.told
	return true
}
