package rpcrdma

import (
	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/rpcwire"
	"github.com/goxprt/xprt/sendctx"
)

// maxHints bounds the procedures whose long replies a client remembers.
const maxHints = 256

// towardXprtServer is a client's policy towards an xprt server. The XID names the slot, the credits are
// fixed, and any malformed message ends the link.
type towardXprtServer struct {
	ch      *ClientChannel
	control control
	slots   []slotNews

	// The other links that the server is to retire: before it is told, and then until it acknowledges.
	toRetire, retiring []rpcwire.LinkID
}

// slotNews is what the server has yet to hear about one slot.
type slotNews struct {
	notice codec.Notice // of kind 0 for none
	held   bool         // until the next tick
}

func (p *towardXprtServer) receive(msg []byte) error {
	ch, h := p.ch, &p.ch.header
	body, err := h.Parse(msg)
	if err != nil {
		return err
	}
	if ch.borrower != nil {
		if err := ch.borrower.earn(h.Credits); err != nil {
			return err
		}
	}
	if ch.isControl(h.Proc) {
		if _, ack := ch.controlProcs(); h.Proc == ack {
			p.acknowledged()
		}
		return p.control.take(h.Proc, body, p)
	}
	call := ch.sentLocked(h.XID)
	if call == nil || h.Proc == codec.ProcAbandon || h.Proc > codec.ProcAck {
		return rpcwire.ProtocolError("no call waits for a reply with the XID %#x", h.XID)
	}
	if h.Fault != codec.FaultRoom {
		p.notify(codec.Notice{Kind: codec.NoticeRelease, XID: h.XID})
	}
	if !call.Abandoned() {
		ch.client.hints.learn(call.Proc, h, ch.client.MaxPayload)
	}
	ch.answerLocked(call, body)
	return nil
}

// acknowledged follows the server's answer to the last control message.
func (p *towardXprtServer) acknowledged() {
	if p.ch.goodbye == goodbyeSent {
		p.ch.goodbye = goodbyeAnswered
	}
	for _, id := range p.retiring {
		p.ch.caller.RetiredLocked(id)
	}
	p.retiring = nil
}

func (p *towardXprtServer) owed() bool {
	return p.control.waiting || p.control.wanted || p.ch.borrower.hasNews()
}

func (p *towardXprtServer) heed(n codec.Notice) {
	if n.Kind == codec.NoticeRecall && p.ch.borrower != nil {
		p.ch.borrower.recalled = true
	} else {
		p.ch.caller.NoticeLocked(n)
	}
}

func (p *towardXprtServer) heedKey(n codec.KeyNotice) error { return p.ch.keys.heed(n) }

func (p *towardXprtServer) notify(n codec.Notice) {
	switch n.Kind {
	case codec.NoticeBye:
		p.ch.goodbye = max(p.ch.goodbye, goodbyeDue)
		p.control.wanted = p.control.wanted || p.ch.goodbye == goodbyeDue
	case codec.NoticeRetire:
		p.toRetire = append(p.toRetire, rpcwire.LinkID(n.XID))
		p.control.wanted = true
		p.ch.link.Doubt() // calls wait for the answer, so its absence must be noticed
	case codec.NoticeRelease:
		p.slots[codec.XIDSlot(n.XID)] = slotNews{notice: n, held: true}
		p.ch.link.RequestTick()
	default:
		p.slots[codec.XIDSlot(n.XID)] = slotNews{notice: n}
		p.control.wanted = true
	}
}

func (p *towardXprtServer) due() bool {
	wanted := p.control.due() || p.ch.borrower.hasNews() && !p.control.waiting
	return wanted && p.ch.commit == confirmed
}

func (p *towardXprtServer) add(batch *sendctx.Ring) {
	p.control.add(&p.ch.channel, batch, p.appendNotices)
}

func (p *towardXprtServer) appendNotices(msg []byte) []byte {
	if p.ch.goodbye == goodbyeDue {
		p.ch.goodbye = goodbyeSent
		p.ch.session.MarkFinished()
		return codec.Notice{Kind: codec.NoticeBye}.Append(msg)
	}
	if p.ch.borrower != nil {
		msg = p.ch.borrower.appendNotices(msg)
	}
	n := min(len(p.toRetire), (p.ch.sendLimit-len(msg))/codec.NoticeSize)
	p.retiring, p.toRetire = p.toRetire[:n:n], p.toRetire[n:]
	p.control.wanted = len(p.toRetire) > 0
	for _, id := range p.retiring {
		msg = codec.Notice{Kind: codec.NoticeRetire, XID: uint32(id)}.Append(msg)
	}
	for i, news := range p.slots {
		if news.notice.Kind == 0 || news.held {
			continue
		}
		if len(msg)+codec.NoticeSize > p.ch.sendLimit {
			p.control.wanted = true
			break
		}
		msg = news.notice.Append(msg)
		p.slots[i] = slotNews{}
	}
	return msg
}

// tick releases the replies that no later call has.
func (p *towardXprtServer) tick(ping bool) {
	p.control.wanted = p.control.wanted || ping
	for i := range p.slots {
		if news := &p.slots[i]; news.held {
			news.held, p.control.wanted = false, true
		}
	}
}

func (p *towardXprtServer) allowance(call *rpcwire.Call) (reply, header int) {
	if !call.Deadline.IsZero() {
		header = codec.TimeoutSize
	}
	reply = codec.ReplyHeaderSize + call.MaxResults
	if hints := p.ch.client.hints; len(hints) > 0 {
		reply = max(reply, hints[call.Proc])
	}
	return reply, header
}

func (p *towardXprtServer) sending(call *rpcwire.Call) (timeout uint64) {
	p.slots[call.Slot] = slotNews{} // the call releases the slot's last reply
	return call.Timeout()
}

// replyHints remembers how long each procedure's replies are, so that its next call offers a Reply
// chunk at once. A size falls slowly, and is forgotten at a reply that came inline.
type replyHints map[rpcwire.Proc]int

func (m *replyHints) learn(proc rpcwire.Proc, h *codec.RDMAHeader, maxPayload int) {
	switch {
	case h.Proc == codec.ProcNoMsg:
		if *m == nil || len(*m) >= maxHints {
			*m = make(replyHints)
		}
		size := int(min(h.Reply.Size(), int64(maxPayload+codec.ReplyHeaderSize)))
		(*m)[proc] = max(size, (*m)[proc]/8*7)
	case h.Proc == codec.ProcMsg && len(*m) > 0:
		delete(*m, proc)
	}
}
