package verbstest

import (
	"context"
	"fmt"
	"slices"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/verbs"
)

// A queue is a CQ with the completions polled from it and not yet looked at.
type queue struct {
	verbs.CQ
	got    []verbs.WC
	paused bool
}

// An end is a queue pair with what it needs. Its slab holds numBufs buffers for sends, then as many
// for receives.
type end struct {
	r      *rig
	ep     verbs.Endpoint
	pd     verbs.PD
	cq     *queue
	srq    verbs.SRQ
	qp     verbs.QP
	num    uint32
	slab   *mem.Slab
	events atomic.Uint32 // a bit for each event seen
	count  atomic.Int64  // how many events it has seen
}

// An endConfig says how an end differs from the usual. Zero values are the defaults.
type endConfig struct {
	sendDepth, recvDepth, cqSize int
	srqDepth                     int  // receive from a new SRQ
	beside                       *end // share this end's PD, CQ, SRQ and slab
	noRNR                        bool // the peer's sends fail if no receive is posted
}

const numBufs = 512 // for each direction

func (r *rig) newEnd(ep verbs.Endpoint, s endConfig) *end {
	r.Helper()
	or := func(n, fallback int) int {
		if n > 0 {
			return n
		}
		return fallback
	}
	e := &end{r: r, ep: ep}
	if b := s.beside; b != nil {
		e.pd, e.cq, e.srq, e.slab = b.pd, b.cq, b.srq, b.slab
	} else {
		e.pd = r.allocPD(ep.Device())
		e.slab = r.register(e.pd, 2*numBufs*bufSize, allAccess)
		cq, err := ep.Device().CreateCQ(or(s.cqSize, min(2*numBufs, r.attr.MaxCQE)))
		r.must(err, "create a CQ")
		r.own(rankQueue, cq)
		e.cq = &queue{CQ: cq}
		r.queues = append(r.queues, e.cq)
	}
	var err error
	if s.srqDepth > 0 {
		e.srq, err = e.pd.CreateSRQ(s.srqDepth)
		r.must(err, "create an SRQ")
		r.own(rankQueue, e.srq)
	}
	e.qp, err = ep.CreateQP(e.pd, verbs.QPConfig{
		CQ: e.cq.CQ, SRQ: e.srq, MaxInline: 64,
		SendDepth: or(s.sendDepth, r.depth), RecvDepth: or(s.recvDepth, r.depth),
		OnEvent: func(ev verbs.Event) {
			e.count.Inc()
			for old := e.events.Load(); !e.events.CompareAndSwap(old, old|1<<ev); {
				old = e.events.Load()
			}
		},
	})
	r.must(err, "create a QP")
	e.num = e.qp.Num()
	r.own(rankQP, e.qp)
	r.ends = append(r.ends, e)
	return e
}

func (r *rig) params(s endConfig) verbs.ConnParams {
	n := uint8(min(4, r.attr.MaxReadDepth))
	p := verbs.ConnParams{InitiatorDepth: n, ResponderDepth: n, Retries: 7, RNRRetries: 7}
	if s.noRNR {
		p.RNRRetries = 0
	}
	return p
}

// dial starts to connect e, and returns a function that waits for the outcome.
func (e *end) dial(ctx context.Context, p verbs.ConnParams) func() (verbs.ConnParams, error) {
	var got verbs.ConnParams
	wait := e.r.start("Connect to return", func() (err error) {
		got, err = e.ep.Connect(ctx, p)
		return err
	})
	return func() (verbs.ConnParams, error) {
		e.r.Helper()
		err := wait()
		return got, err
	}
}

// join connects two ends. The server may not send until the client has.
func (r *rig) join(cs, ss endConfig) (c, s *end) {
	r.Helper()
	c = r.newEnd(r.resolve(), cs)
	connected := c.dial(r.ctx, r.params(cs))
	ep, _ := r.next()
	s = r.newEnd(ep, ss)
	r.must(ep.Accept(r.params(ss)), "accept")
	_, err := connected()
	r.must(err, "connect")
	return c, s
}

// pair connects two ends, either of which may then send.
func (r *rig) pair(cs, ss endConfig) (c, s *end) {
	r.Helper()
	c, s = r.join(cs, ss)
	c.sendTo(s, numBufs-1)
	return c, s
}

func (e *end) saw(ev verbs.Event) bool { return e.events.Load()&(1<<ev) != 0 }

func (e *end) buf(i int) []byte { return e.slab.Bytes()[i*bufSize:][:bufSize] }

// sendWR returns a signalled Send of message i.
func (e *end) sendWR(i int) verbs.SendWR {
	buf := e.buf(i % numBufs)[:len(message(i))]
	copy(buf, message(i))
	return verbs.SendWR{ID: uint64(i), Buf: buf, LKey: e.slab.LKey(), Flags: verbs.SendSignaled}
}

func (e *end) recvWR(i int) verbs.RecvWR {
	return verbs.RecvWR{ID: recvBit | uint64(i), Buf: e.buf(numBufs + i%numBufs), LKey: e.slab.LKey()}
}

// rdmaWR returns a signalled Read or Write between buf, which is in e's slab, and the peer's mr.
func (e *end) rdmaWR(op verbs.Opcode, buf []byte, mr verbs.MR, offset int) verbs.SendWR {
	return verbs.SendWR{
		Op: op, Buf: buf, LKey: e.slab.LKey(), Flags: verbs.SendSignaled,
		RemoteAddr: mr.Addr() + uint64(offset), RKey: mr.RKey(),
	}
}

func (e *end) post(wrs ...verbs.SendWR) {
	e.r.Helper()
	if n, err := e.qp.PostSend(wrs); err != nil || n != len(wrs) {
		e.r.Fatalf("PostSend queued %d of %d: %v", n, len(wrs), err)
	}
}

func (e *end) postRecv(wrs ...verbs.RecvWR) {
	e.r.Helper()
	post := e.qp.PostRecv
	if e.srq != nil {
		post = e.srq.PostRecv
	}
	if n, err := post(wrs); err != nil || n != len(wrs) {
		e.r.Fatalf("PostRecv queued %d of %d: %v", n, len(wrs), err)
	}
}

// find returns the index of the oldest completion of one of e's queues, or -1.
func (e *end) find(kind uint64) int {
	return slices.IndexFunc(e.cq.got, func(wc verbs.WC) bool { return wc.QP == e.num && wc.ID&recvBit == kind })
}

// take waits for the next completion of the queue that id belongs to, which must be id's.
func (e *end) take(id uint64) verbs.WC {
	e.r.Helper()
	e.r.until(fmt.Sprintf("the completion of %#x on QP %d", id, e.num), func() bool { return e.find(id&recvBit) >= 0 })
	i := e.find(id & recvBit)
	wc := e.cq.got[i]
	e.cq.got = slices.Delete(e.cq.got, i, i+1)
	if wc.ID != id {
		e.r.Fatalf("the next completion is of %#x (%v), want %#x", wc.ID, wc.Status, id)
	}
	return wc
}

// expect is take, for a completion with one of the given statuses.
func (e *end) expect(id uint64, want ...verbs.Status) verbs.WC {
	e.r.Helper()
	wc := e.take(id)
	if !slices.Contains(want, wc.Status) {
		e.r.Fatalf("%#x completed with %q, want one of %q", id, wc.Status, want)
	}
	return wc
}

func (e *end) do(wr verbs.SendWR) {
	e.r.Helper()
	e.post(wr)
	e.expect(wr.ID, verbs.StatusOK)
}

// received waits for receive i, which must hold message msg.
func (e *end) received(i, msg int) {
	e.r.Helper()
	wr := e.recvWR(i)
	wc := e.expect(wr.ID, verbs.StatusOK)
	e.r.same(wr.Buf[:min(wc.Len, bufSize)], message(msg), "message")
}

// sendTo sends message i to peer, and checks that it arrives.
func (e *end) sendTo(peer *end, i int) {
	e.r.Helper()
	peer.postRecv(peer.recvWR(i))
	e.do(e.sendWR(i))
	peer.received(i, i)
}

// quiet checks that no completion is left, or about to come.
func (r *rig) quiet() {
	r.Helper()
	r.pause()
	for _, q := range r.queues {
		if len(q.got) > 0 {
			r.Fatalf("unexpected completions: %+v", q.got)
		}
	}
}

// expectRefused posts wr, which the peer must refuse. A Send or Write may complete once it has left,
// as on iWARP, so a Read follows: that cannot succeed without the peer.
func (e *end) expectRefused(peer *end, wr verbs.SendWR, cause ...verbs.Status) {
	e.r.Helper()
	read := e.rdmaWR(verbs.OpRead, e.buf(numBufs - 2)[:1], peer.slab, 0)
	read.ID = readID
	n, err := e.qp.PostSend([]verbs.SendWR{wr, read})
	if n == 0 {
		e.r.Fatalf("PostSend: %v", err)
	}
	switch {
	case wr.Op != verbs.OpRead:
		cause = append(cause, verbs.StatusOK, verbs.StatusFlushed)
	case e.r.iwarp():
		cause = append(cause, verbs.StatusFlushed)
	}
	failed := e.expect(wr.ID, cause...).Status != verbs.StatusOK
	if n == 1 {
		return // refused, as the QP had failed already
	}
	e.r.until("the Read behind the refused request", func() bool {
		if failed || e.saw(verbs.EventDisconnected) || e.saw(verbs.EventQPError) {
			e.fail()
		}
		return e.find(0) >= 0
	})
	if e.take(readID).Status == verbs.StatusOK {
		e.r.Fatal("the connection works after a request that the peer had to refuse")
	}
}

// fail moves the QP to the error state and has it flush all that was posted.
func (e *end) fail() {
	e.r.Helper()
	e.r.must(e.qp.SetError(), "SetError")
	if d, ok := e.qp.(verbs.Drainer); ok {
		e.r.must(d.Drain(), "Drain")
	}
}

// message returns a distinct message for each i.
func message(i int) []byte { return fmt.Appendf(nil, "message %d", i) }

// fill writes a pattern that depends on seed and does not repeat within a page.
func fill(b []byte, seed int) []byte {
	for i := range b {
		b[i] = byte(i*7 + i>>8 + i>>16 + seed)
	}
	return b
}
