package rpcrdma

import (
	"fmt"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/fifo"
	"github.com/goxprt/xprt/internal/rpcwire"
	"github.com/goxprt/xprt/sendctx"
)

// control is the exchange of notices between xprt peers, which takes no credit: each side has one
// control message unanswered at most. Without notices such a message is a keepalive.
type control struct {
	wanted  bool // this side has something to say
	waiting bool // its last message is unanswered
	ackOwed bool
	keys    fifo.Queue[codec.KeyNotice] // yet to be sent, in order
}

func (c *control) due() bool { return c.ackOwed || c.wanted && !c.waiting }

func (c *control) tellKey(n codec.KeyNotice) {
	c.keys.Push(n)
	c.wanted = true
}

// add adds the message that is due. appendNotices fills it, unless it is an acknowledgement.
func (c *control) add(ch *channel, batch *sendctx.Ring, appendNotices func(msg []byte) []byte) {
	message, ack := ch.controlProcs()
	if c.ackOwed {
		c.ackOwed = false
		ch.send(batch, ch.stage(batch, 0, ack))
		return
	}
	c.wanted, c.waiting = false, true
	msg := appendNotices(ch.stage(batch, 0, message))
	for c.keys.Len() > 0 && len(msg)+codec.KeyNoticeSize <= ch.sendLimit {
		msg = c.keys.Pop().Append(msg)
	}
	c.wanted = c.wanted || c.keys.Len() > 0
	ch.send(batch, msg)
}

func (ch *channel) controlProcs() (message, ack codec.RDMAProc) {
	if ch.backward {
		return codec.ProcBackControl, codec.ProcBackAck
	}
	return codec.ProcControl, codec.ProcAck
}

func (ch *channel) isControl(proc codec.RDMAProc) bool {
	message, ack := ch.controlProcs()
	return proc == message || proc == ack
}

// A hearer takes the notices of a control message. An error ends the link.
type hearer interface {
	heed(n codec.Notice)
	heedKey(n codec.KeyNotice) error
}

// take takes a control message or an acknowledgement.
func (c *control) take(proc codec.RDMAProc, body []byte, h hearer) (err error) {
	if proc == codec.ProcAck || proc == codec.ProcBackAck {
		c.waiting = false
		return nil
	}
	if c.ackOwed {
		return rpcwire.ProtocolError("a second control message came before the first was answered")
	}
	c.ackOwed = true
	for len(body) > 0 {
		if body, err = takeNotice(body, h); err != nil {
			return fmt.Errorf("control message: %w", err)
		}
	}
	return nil
}

func takeNotice(body []byte, h hearer) (rest []byte, err error) {
	if codec.IsKeyNotice(body) {
		notice, rest, err := codec.ParseKeyNotice(body)
		if err != nil {
			return nil, err
		}
		return rest, h.heedKey(notice)
	}
	notice, rest, err := codec.ParseNotice(body)
	if err == nil {
		h.heed(notice)
	}
	return rest, err
}
