package rpc

import (
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/sendctx"
)

// answerLocked starts to answer x, its slot's waiter, with res. That is nil if it is no longer kept.
func (p *peer) answerLocked(x *exchange, res *result) {
	h := &x.header
	h.Reads, h.Timeout, h.Proc = h.Reads[:0], 0, codec.ProcMsg
	if res != nil {
		res.refs++
		x.result = res
	}
	switch {
	case x.cancelled:
		p.faultLocked(x, codec.FaultCancelled)
	case res == nil:
		p.faultLocked(x, codec.FaultLost)
	case res.fault != 0:
		if p.faultLocked(x, res.fault); !p.foreign {
			x.body = res.stream
		}
	default:
		if p.fitLocked(x, res) {
			x.step = stepWrite
			p.tasks.push(x)
			return
		}
	}
	p.postLocked(x)
}

// fitLocked chooses how res travels, and reports whether that takes RDMA Writes. If not, the answer
// is complete.
func (p *peer) fitLocked(x *exchange, res *result) (writes bool) {
	h := &x.header
	long := h.Size()+len(res.stream) > p.sendLimit
	switch {
	case h.Size() > p.sendLimit || len(res.data) > 0 && len(h.Writes) == 0:
		p.faultLocked(x, codec.FaultChunk)
	case long && h.Reply.Size() < int64(len(res.stream)) || len(res.data) > 0 && h.Writes[0].Size() < int64(len(res.data)):
		p.faultLocked(x, codec.FaultRoom)
		if h.Detail[1] = uint32(len(res.data)); long {
			h.Detail[0] = uint32(len(res.stream))
		}
	case long:
		h.Proc = codec.ProcNoMsg
		return true
	case len(res.data) > 0:
		x.body = res.stream
		return true
	default:
		x.body = res.stream
		x.fill(nil, nil)
	}
	return false
}

// faultLocked makes x's answer a fault. The RFC has one code for them all.
func (p *peer) faultLocked(x *exchange, fault codec.Fault) {
	h := &x.header
	h.Proc, h.Fault, h.Detail, h.Timeout, x.body = codec.ProcOutcome, fault, [2]uint32{}, 0, nil
	if p.foreign {
		h.Proc, h.Fault = codec.ProcError, codec.FaultChunk
	}
}

// postLocked queues x's answer, which needs no transfer, and has a worker post it.
func (p *peer) postLocked(x *exchange) {
	p.outbox.push(x)
	if !p.flushDue {
		p.flushDue = true
		p.tasks.push(nil)
	}
}

// pumpLocked posts what is due. It releases mu while it posts; what others queue meanwhile goes out
// in its next batch.
func (p *peer) pumpLocked() {
	if p.link != nil {
		p.channel.sender.PumpLocked()
	}
}

func (p *peer) due(l *link.Link) bool { return p.link == l && p.dueLocked() }

func (p *peer) fill(batch *sendctx.Ring) (added bool) {
	p.wanting = p.wary > 0
	p.link.Want(p.wanting)
	for batch.Room() > 0 && p.addLocked(batch) {
		added = true
	}
	return added
}

func (p *peer) dueLocked() bool {
	return p.outbox.len() > 0 || p.ackDue || p.controlDue && !p.controlBusy || p.probe.state == probeDue || p.wanting != (p.wary > 0)
}

// addLocked adds to the batch, which has room, and reports whether it did.
func (p *peer) addLocked(ring *sendctx.Ring) bool {
	var msg []byte
	switch {
	case p.ackDue:
		p.ackDue = false
		msg = appendBare(ring.Stage(0)[:0], 0, p.credits, codec.ProcAck)
	case p.controlDue && !p.controlBusy:
		p.controlDue, p.controlBusy = false, true
		if msg = appendBare(ring.Stage(0)[:0], 0, p.credits, codec.ProcControl); p.srv.closing.Load() {
			msg, p.told = codec.Notice{Kind: codec.NoticeClosing}.Append(msg), true
		}
	case p.probe.state == probeDue:
		p.addProbeLocked(ring)
		return true
	case p.outbox.len() == 0:
		return false
	default:
		x := p.outbox.peek()
		if x.posted < len(x.wrs) {
			if x.addTo(ring); x.posted == len(x.wrs) && x.step == stepLoad {
				p.retireLocked(p.outbox.pop())
			}
			return true
		}
		x.header.Credits = uint32(p.credits)
		msg = append(x.header.Append(ring.Stage(0)[:0]), x.body...)
		p.answeredLocked(x)
		p.retireLocked(p.outbox.pop())
	}
	p.count.bytesSent += uint64(len(msg))
	ring.Send(len(msg), nil)
	return true
}

// answeredLocked notes that x's answer is being posted, which frees the slot unless the client is
// to come back with larger chunks.
func (p *peer) answeredLocked(x *exchange) {
	s := x.slot
	s.waiter, s.fetching = nil, x.header.Fault == codec.FaultRoom && s.kept != nil
	switch {
	case s.kept == nil:
	case s.fetching:
		s.fetchBy = time.Now().Add(p.srv.cfg.links.ResumeWindow)
		p.link.RequestTick()
	case x.cancelled || s.kept.charged == 0:
		p.forgetLocked(s)
	default:
		s.kept.rank &^= unsent
	}
}

// retireLocked ends an exchange's stay in the outbox, or hands it back to the worker that waits.
func (p *peer) retireLocked(x *exchange) {
	if x.queued {
		x.queued = false
		x.signal.Notify()
		return
	}
	x.dropResultLocked()
	x.recycle()
}

func (x *exchange) dropResultLocked() {
	if x.result != nil {
		x.result.unrefLocked()
		x.result = nil
	}
}
