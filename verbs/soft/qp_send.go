package soft

import (
	"fmt"
	"time"

	"github.com/goxprt/xprt/verbs"
)

var (
	errSendFull = fmt.Errorf("soft: the send queue frees an entry only when a completion is polled: %w", verbs.ErrQueueFull)
	errLatePost = invalid("this device refuses work for a queue pair in the error state")
	errNotReady = invalid("cannot send on a queue pair that is not connected yet")
)

// A sendWQE is a send work request that has not completed.
type sendWQE struct {
	id         uint64
	buf        []byte
	readDst    []byte // where a Read's response is placed: buf, unless the device has OvertakenReads
	addr       uint64
	lkey, rkey uint32
	op         verbs.Opcode
	flags      verbs.SendFlags
	access     verbs.Access
	status     verbs.Status // a failure that waits for earlier requests to complete
	window     *window
	region     *region
	inline     *[maxInline]byte // a copy of inline data; the next request in this entry reuses it
}

type sendQueue struct {
	workQueue
	wqes     ring[sendWQE]
	sent     int // how many of the oldest wqes have run, but cannot complete before a Read among them
	maxReads int
	ready    bool
	repeated bool // RepeatedFlush has completed a Read twice
	delayed  delayedReads
}

func (q *qp) PostSend(wrs []verbs.SendWR) (int, error) {
	sq := &q.sq
	sq.mu.Lock()
	n, err := q.queueSendsLocked(wrs)
	if n > 0 && !q.failed.Load() {
		if q.maySend.Load() {
			q.link.transmitLocked()
		} else {
			q.failSendLocked(verbs.StatusOther) // the accepting side spoke first
		}
	}
	// Inline data that has not left yet must outlive the caller's buffer.
	for i := max(sq.sent, sq.wqes.len()-n); i < sq.wqes.len(); i++ {
		if e := sq.wqes.at(i); e.flags&verbs.SendInline != 0 {
			if e.inline == nil {
				e.inline = new([maxInline]byte)
			}
			e.buf = e.inline[:copy(e.inline[:], e.buf)]
		}
	}
	sq.mu.Unlock()
	q.flushIfFailed()
	return n, err
}

func (q *qp) queueSendsLocked(wrs []verbs.SendWR) (n int, err error) {
	sq := &q.sq
	strand := false
	if q.failed.Load() {
		if strand, err = q.checkLatePost(); err != nil {
			return 0, err
		}
	} else if !sq.ready {
		return 0, errNotReady
	}
	for i := range wrs {
		wr := &wrs[i]
		if sq.posted-q.polled.sends.Load() >= sq.depth {
			return i, errSendFull
		}
		if err := q.checkSend(wr); err != nil {
			return i, err
		}
		e := sq.wqes.push()
		e.id, e.buf, e.addr, e.lkey, e.rkey = wr.ID, wr.Buf, wr.RemoteAddr, wr.LKey, wr.RKey
		e.op, e.flags, e.status = wr.Op, wr.Flags, verbs.StatusOK
		switch {
		case wr.Op == verbs.OpBind:
			e.window, e.region, e.access = wr.Bind.Window.(*window), wr.Bind.Region.(*region), wr.Bind.Access
		case wr.Op == verbs.OpRead && q.dev.traits.OvertakenReads:
			e.readDst = make([]byte, len(wr.Buf))
		case wr.Op == verbs.OpRead:
			e.readDst = wr.Buf
		}
		sq.posted++
		if strand {
			sq.stranded++
		}
	}
	return len(wrs), nil
}

// checkSend refuses malformed requests. Keys are checked only when the request runs.
func (q *qp) checkSend(wr *verbs.SendWR) error {
	if wr.Flags&verbs.SendInline != 0 {
		if wr.Op != verbs.OpSend && wr.Op != verbs.OpWrite {
			return invalid("only a Send or a Write can be inline")
		}
		if len(wr.Buf) > q.maxInline {
			return invalid("%d bytes inline, but the queue pair allows %d", len(wr.Buf), q.maxInline)
		}
	}
	switch wr.Op {
	case verbs.OpSend, verbs.OpWrite:
	case verbs.OpRead:
		if len(wr.Buf) == 0 {
			return invalid("a Read needs a buffer")
		}
	case verbs.OpBind:
		if wr.Bind == nil {
			return invalid("OpBind needs a Bind")
		}
		_, isWindow := wr.Bind.Window.(*window)
		_, isRegion := wr.Bind.Region.(*region)
		if !isWindow || !isRegion {
			return invalid("OpBind needs a window and a region of this device")
		}
		return nil
	case verbs.OpInvalidate:
		return nil
	default:
		return invalid("unknown opcode %d", wr.Op)
	}
	if len(wr.Buf) > maxMessage {
		return invalid("%d bytes in one request, but the limit is %d", len(wr.Buf), maxMessage)
	}
	return nil
}

// acquireBuf acquires the local memory of a Send, Write or Read. The mkey is nil if the request needs
// none.
func (q *qp) acquireBuf(e *sendWQE) (mk *mkey, ok bool) {
	if len(e.buf) == 0 || e.flags&verbs.SendInline != 0 {
		return nil, true
	}
	var need verbs.Access
	if e.op == verbs.OpRead {
		need = verbs.AccessLocalWrite
	}
	mk = q.pd.acquireLocal(e.lkey, e.buf, need)
	return mk, mk != nil
}

// completeSendLocked ends the oldest request.
func (q *qp) completeSendLocked(status verbs.Status) {
	sq := &q.sq
	e := sq.wqes.at(0)
	sq.wqes.pop()
	sq.sent = max(sq.sent-1, 0)
	switch position := sq.posted - sq.wqes.n; {
	case e.op == verbs.OpRead && status == verbs.StatusOK && q.dev.traits.OvertakenReads:
		q.delayReadLocked(e, position)
	case status != verbs.StatusOK || e.flags&verbs.SendSignaled != 0:
		sq.delayed.reported = position
		q.cq.add(q, e.id, status, 0, position, false)
	}
	e.buf, e.readDst = nil, nil
}

// failSendLocked fails the queue pair, and completes the oldest request, if there is one, with status.
func (q *qp) failSendLocked(status verbs.Status) {
	q.fail()
	if q.sq.wqes.len() > q.sq.stranded {
		q.completeSendLocked(status)
	}
}

// flushSends flushes the send queue, and reports whether any of its flushes is still to be polled.
func (q *qp) flushSends() bool {
	sq := &q.sq
	sq.mu.Lock()
	defer sq.mu.Unlock()
	for len(sq.delayed.reads) > 0 {
		q.completeDelayedLocked(verbs.StatusFlushed)
	}
	for sq.wqes.len() > sq.stranded {
		id, op := sq.wqes.at(0).id, sq.wqes.at(0).op
		q.completeSendLocked(verbs.StatusFlushed)
		sq.flushing, sq.flushed = true, sq.posted-sq.wqes.n
		if op == verbs.OpRead && q.dev.traits.RepeatedFlush && !sq.repeated {
			sq.repeated = true
			q.cq.add(q, id, verbs.StatusFlushed, 0, sq.flushed, false)
		}
	}
	return sq.flushesWaiting(&q.polled.sends)
}

// readDelay is how long a device with OvertakenReads delays a Read after its response has come.
const readDelay = 2 * time.Millisecond

// delayedReads implements OvertakenReads. It keeps each Read's response in a temporary buffer while
// later requests complete. It is guarded by sq.mu.
type delayedReads struct {
	reads    []delayedRead
	timer    *time.Timer // runs while reads is not empty
	reported uint32      // queue position of the newest completion
}

type delayedRead struct {
	sendWQE
	position uint32
}

// delayReadLocked takes over e, a Read that has left the send queue with its response.
func (q *qp) delayReadLocked(e *sendWQE, position uint32) {
	d := &q.sq.delayed
	d.reads = append(d.reads, delayedRead{*e, position})
	if d.timer == nil {
		d.timer = time.AfterFunc(readDelay, q.placeDelayedReads)
	}
}

// placeDelayedReads completes the delayed Reads. It waits until the completions that overtook them
// have been polled, so that a slow poller sees the fault too.
func (q *qp) placeDelayedReads() {
	defer q.flushIfFailed()
	q.sq.mu.Lock()
	defer q.sq.mu.Unlock()
	d := &q.sq.delayed
	switch {
	case q.failed.Load():
		return
	case int32(d.reported-d.reads[0].position) > 0 && d.reported != q.polled.sends.Load():
		d.timer.Reset(readDelay)
		return
	}
	d.timer = nil
	for len(d.reads) > 0 {
		e := &d.reads[0].sendWQE
		mk, ok := q.acquireBuf(e)
		if !ok {
			q.fail()
			q.completeDelayedLocked(verbs.StatusLocalProtection)
			return
		}
		copy(e.buf, e.readDst)
		mk.release()
		q.completeDelayedLocked(verbs.StatusOK)
	}
}

// completeDelayedLocked completes the oldest delayed Read.
func (q *qp) completeDelayedLocked(status verbs.Status) {
	d := &q.sq.delayed
	r := d.reads[0]
	d.reads = d.reads[1:]
	if status == verbs.StatusOK && r.flags&verbs.SendSignaled == 0 {
		return
	}
	if int32(r.position-d.reported) > 0 { // never move back, since freed entries must stay free
		d.reported = r.position
	}
	q.cq.add(q, r.id, status, 0, d.reported, false)
}

// drop forgets the Reads of a closed queue pair.
func (d *delayedReads) drop() {
	if d.timer != nil {
		d.timer.Stop()
	}
	*d = delayedReads{}
}
