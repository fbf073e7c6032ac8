package rpcrdma

import (
	"fmt"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/rpcwire"
	"github.com/goxprt/xprt/sendctx"
)

// control is the exchange of notices between xprt peers, which takes no credit: each side has one
// control message unanswered at most. Without notices such a message is a keepalive.
type control struct {
	wanted  bool // this side has something to say
	waiting bool // its last message is unanswered
	ackOwed bool
}

func (c *control) due() bool { return c.ackOwed || c.wanted && !c.waiting }

// add adds the message that is due. appendNotices fills it, unless it is an acknowledgement.
func (c *control) add(ch *channel, batch *sendctx.Ring, appendNotices func(msg []byte) []byte) {
	message, ack := ch.controlProcs()
	if c.ackOwed {
		c.ackOwed = false
		ch.send(batch, ch.stage(batch, 0, ack))
		return
	}
	c.wanted, c.waiting = false, true
	ch.send(batch, appendNotices(ch.stage(batch, 0, message)))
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

// take takes a control message or an acknowledgement, and passes each notice to heed.
func (c *control) take(proc codec.RDMAProc, body []byte, heed func(codec.Notice)) error {
	if proc == codec.ProcAck || proc == codec.ProcBackAck {
		c.waiting = false
		return nil
	}
	if c.ackOwed {
		return rpcwire.ProtocolError("a second control message came before the first was answered")
	}
	c.ackOwed = true
	for len(body) > 0 {
		notice, rest, err := codec.ParseNotice(body)
		if err != nil {
			return fmt.Errorf("control message: %w", err)
		}
		heed(notice)
		body = rest
	}
	return nil
}
