package rpc

import (
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/rpcwire"
)

func (p *peer) slotCallLocked(in *inlet, x *rpcwire.Exchange, inline []byte) error {
	xid := x.XID
	s, err := p.slots.namedLocked(xid, p.server.cfg.Credits)
	if err != nil {
		return err
	}
	s.await(in, x)
	if xid == s.xid {
		p.repeatLocked(s)
		return nil
	}
	p.slots.forgetLocked(s)
	if x.Cancelled { // abandoned before it came
		s.xid = xid
		p.answerLocked(s, nil)
	} else {
		p.scheduleLocked(s, inline)
	}
	return nil
}

// repeatLocked takes a resend or an abandonment of the call that the slot has begun.
func (p *peer) repeatLocked(s *slot) {
	abandoned := s.waiter.Cancelled
	if !abandoned && !s.fetching() {
		p.count.resends++
	}
	switch {
	case s.running == nil:
		p.answerLocked(s, s.kept)
	case abandoned:
		s.running.Cancel()
	case p.extended:
		s.inlet.wire.NotifyLocked(codec.Notice{Kind: codec.NoticeRunning, XID: s.xid})
	}
}

// noticeLocked ignores a notice that a reply has overtaken.
func (p *peer) noticeLocked(n codec.Notice) {
	i := codec.XIDSlot(n.XID)
	if i >= len(p.slots.all) {
		return
	}
	switch s := p.slots.all[i]; n.Kind {
	case codec.NoticeRelease:
		if s.xid == n.XID {
			p.slots.forgetLocked(s)
		}
	case codec.NoticeCancel, codec.NoticeDeadline:
		if s.waiter == nil || s.waiter.XID != n.XID {
			return
		}
		s.waiter.Cancelled = true
		s.cancelPlacing()
		if s.parked != nil {
			p.dropParkedLocked(s)
			s.xid = n.XID
			p.answerLocked(s, nil)
		}
		// A deadline passes here a moment later by itself, and the handler should see it as one.
		if s.running == nil {
			return
		}
		if _, timed := s.running.Deadline(); n.Kind == codec.NoticeCancel || !timed {
			s.running.Cancel()
		}
	}
}

// scheduleLocked hands the new call that waits in s to the workers.
func (p *peer) scheduleLocked(s *slot, inline []byte) {
	x := s.waiter
	t := task{
		kind: taskLoad, wire: s.inlet.wire, slot: s, exchange: x, takesData: x.TakesData,
		inline: append(p.takeArgBufferLocked(), inline...),
	}
	t.call, t.credential = newInvocation(inline)
	t.call.request.XID, t.call.request.Remote, t.call.request.Peer = x.XID, s.inlet.remote, &p.identity
	if x.Timeout != 0 {
		t.call.ctx.SetDeadline(time.Now().Add(x.Timeout))
	}
	if x.Footprint == 0 {
		t.kind = taskRun
		if p.extended && codec.IsExtensionCall(inline, codec.ProcAdmission) {
			t.kind = taskGreet
		}
		p.beginLocked(&t)
	} else if x.DataSize > 0 && len(p.server.placers) > 0 {
		p.planPlacementLocked(&t)
	}
	p.pool.noteCallLocked(s.index)
	if t.kind != taskLoad || p.admission.state != admitted || p.reserveLocked(&t) {
		p.pool.tasks.Push(t)
	}
}

// beginLocked is the moment from which a call counts as having run: all of it has arrived.
func (p *peer) beginLocked(t *task) {
	t.slot.xid, t.slot.running, t.slot.placing = t.call.request.XID, &t.call.ctx, nil
	p.count.running++
	if t.kind != taskGreet {
		p.count.calls++
	}
}

// doLocked does a worker's task. It releases mu meanwhile.
func (p *peer) doLocked(w *worker) {
	switch t := &w.task; t.kind {
	case taskLoad:
		p.loadLocked(w)
	case taskLoaded:
		p.takeLoadLocked(w, t.wire.(rpcwire.Mover).FinishLoadLocked(t.exchange))
	case taskPlace:
		p.placeLocked(w)
	case taskRun:
		p.runLocked(w, t.inline, p.screenLocked(t.call.request.XID))
	case taskGreet:
		p.greetLocked(w)
	case taskWrite:
		if moving := t.wire.WriteLocked(t.exchange, &t.result.Reply); moving {
			p.pool.suspendLocked(t, taskWritten)
		} else {
			t.result.unrefLocked()
		}
	case taskWritten:
		t.wire.(rpcwire.Mover).FinishWriteLocked(t.exchange)
		t.result.unrefLocked()
	case taskFlush:
		for _, in := range p.inlets {
			in.wire.PumpLocked()
		}
	}
}

func (p *peer) loadLocked(w *worker) {
	t := &w.task
	load := rpcwire.Load{Refusal: p.screenLocked(t.call.request.XID)}
	switch {
	case load.Refusal != nil || t.slot.waiter != t.exchange:
	case t.placement.needsNoLoad():
		load = t.placement.landLocked(t)
	case t.memory == nil && !p.reserveLocked(t): // it had to wait for its Placer, or for the verdict on its client
		return
	default:
		load = t.wire.LoadLocked(t.exchange, t.inline)
	}
	p.takeLoadLocked(w, load)
}

// takeLoadLocked runs a call if all of it has come. It releases mu meanwhile.
func (p *peer) takeLoadLocked(w *worker, load rpcwire.Load) {
	r, t := &w.runner, &w.task
	if load.Moving {
		p.pool.suspendLocked(t, taskLoaded)
		return
	}
	r.draft.blocks = append(r.draft.blocks, load.Blocks[:]...)
	if t.slot.waiter != t.exchange || load.Message == nil && load.Refusal == nil { // the client will send it again
		r.draft.end(nil)
		p.server.memory.release(t.memory)
		p.keepArgBufferLocked(t.inline)
		p.dropPlacementLocked(t)
		return
	}
	p.server.memory.shrink(t.memory, t.exchange.Footprint)
	p.beginLocked(t)
	if t.exchange.Cancelled {
		t.call.ctx.Cancel()
	}
	p.runLocked(w, load.Message, load.Refusal)
}

// runLocked runs the call in msg, unless it has been refused, and answers. It releases mu meanwhile.
func (p *peer) runLocked(w *worker, msg []byte, refusal *rpcwire.Reply) {
	r, t := &w.runner, &w.task
	timed := p.pool.overlap > 0
	r.server, r.explain, r.extended = p.server, !p.foreign, p.extended
	p.mu.Unlock()
	if timed {
		w.watch.start()
	} else {
		w.watch.stop()
	}
	res := newResult()
	defer func() { // also if the handler ends its goroutine
		slow := timed && w.watch.lap() >= slowHandler
		charged := r.draft.charged
		r.draft.end(res.DataBlock)
		res.budget = &p.server.memory
		res.budget.charge(res.blockBytes() - charged)
		res.budget.release(t.memory)
		t.call.ctx.Cancel()
		p.mu.Lock()
		if p.resumes {
			p.slots.admitLocked(res)
		}
		if slow {
			p.pool.wary = waryCalls
		}
		p.finishLocked(t, res)
	}()
	if refusal != nil {
		res.Fault, res.Stream = refusal.Fault, append(res.Stream, refusal.Stream...)
		return
	}
	r.run(t, msg, res)
}

// finishLocked gives the slot the reference to res, and answers whoever waits there now.
func (p *peer) finishLocked(t *task, res *result) {
	s := t.slot
	p.keepArgBufferLocked(t.inline)
	p.dropPlacementLocked(t)
	p.count.running--
	s.running = nil
	p.slots.keepLocked(s, res)
	if s.waiter != nil {
		p.answerLocked(s, res)
	}
	if !p.resumes || p.state == peerEnded || s.waiter == nil && res.charged == 0 {
		p.slots.forgetLocked(s)
	}
}

// answerLocked starts to answer the slot's waiter with res, which is nil if it is no longer kept.
func (p *peer) answerLocked(s *slot, res *result) {
	var reply *rpcwire.Reply
	if res != nil {
		res.refs++
		reply = &res.Reply
	}
	if s.inlet.wire.AnswerLocked(s.waiter, reply) {
		p.pool.tasks.Push(task{kind: taskWrite, wire: s.inlet.wire, exchange: s.waiter, result: res})
		return
	}
	s.outgoing = res
	p.pool.queueFlushLocked()
}

func (p *peer) answeredLocked(x *rpcwire.Exchange, final bool) {
	s := p.slots.all[x.Slot]
	s.dropWaiter()
	switch {
	case s.kept == nil:
	case !final:
		s.fetchBy = time.Now().Add(p.server.cfg.links.ResumeWindow)
		p.pool.wire.RequestTickLocked()
	case x.Cancelled || s.kept.charged == 0:
		p.slots.forgetLocked(s)
	default:
		s.kept.rank &^= unsent
	}
}

// takeArgBufferLocked returns an empty buffer that no other client's call has used or will use,
// because a handler may keep a slice of it.
func (p *peer) takeArgBufferLocked() []byte {
	n := len(p.argBuffers)
	if n == 0 {
		return nil
	}
	buf := p.argBuffers[n-1]
	p.argBuffers = p.argBuffers[:n-1]
	return buf
}

func (p *peer) keepArgBufferLocked(buf []byte) {
	if len(p.inlets) > 0 {
		p.argBuffers = append(p.argBuffers, buf[:0])
	}
}
