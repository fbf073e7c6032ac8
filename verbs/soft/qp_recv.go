package soft

import (
	"fmt"
	"time"

	"github.com/goxprt/xprt/verbs"
)

const (
	rnrDelay   = 50 * time.Millisecond // per retry
	rnrForever = 7
)

var (
	errRecvFull  = fmt.Errorf("soft: a receive queue frees an entry only when its completion is polled: %w", verbs.ErrQueueFull)
	errRecvEmpty = invalid("a receive needs a buffer")
	errRecvOnSRQ = invalid("the queue pair has no receive queue of its own; post to its SRQ")
)

type recvWQE struct {
	id   uint64
	buf  []byte
	lkey uint32
}

type recvQueue struct {
	workQueue
	wqes       ring[recvWQE] // on an SRQ, at most the one taken for the current message
	maxReads   int
	rnrRetries uint8
	waiting    bool        // a message is waiting for a receive to be posted
	rnrTimer   *time.Timer // fires at rnrEnd, when the RNR retries run out
	rnrEnd     time.Time
}

func (rq *recvQueue) stopWaitingLocked() {
	rq.waiting = false
	if rq.rnrTimer != nil {
		rq.rnrTimer.Stop()
		rq.rnrTimer = nil
	}
}

// queueRecvs appends as many of wrs as there is room for.
func queueRecvs(wqes *ring[recvWQE], wrs []verbs.RecvWR, room uint32) (int, error) {
	wqes.reserve(min(len(wrs), int(room)))
	for i := range wrs {
		wr := &wrs[i]
		switch {
		case i >= int(room):
			return i, errRecvFull
		case len(wr.Buf) == 0:
			return i, errRecvEmpty
		}
		e := wqes.push()
		e.id, e.buf, e.lkey = wr.ID, wr.Buf, wr.LKey
	}
	return len(wrs), nil
}

func (q *qp) PostRecv(wrs []verbs.RecvWR) (n int, err error) {
	if q.srq != nil {
		return 0, errRecvOnSRQ
	}
	rq := &q.rq
	rq.mu.Lock()
	strand := false
	if q.failed.Load() {
		strand, err = q.checkLatePost()
	}
	if err == nil {
		n, err = queueRecvs(&rq.wqes, wrs, rq.depth-(rq.posted-q.polled.recvs.Load()))
		rq.posted += uint32(n)
		if strand {
			rq.stranded += n
		}
	}
	waiting := rq.waiting
	rq.mu.Unlock()
	if waiting {
		q.link.retryRecv()
	}
	q.flushIfFailed()
	return n, err
}

// claimRecvLocked finds the receive for a message of n bytes. If it returns nil and StatusOK, the
// message must wait for link.retryRecv. Any other status is the one to report to the sender.
func (q *qp) claimRecvLocked(n int) (*recvWQE, verbs.Status) {
	rq := &q.rq
	if rq.wqes.len() == 0 && (q.srq == nil || !q.srq.take(q, rq.rnrRetries > 0)) {
		switch {
		case rq.rnrRetries == 0, rq.rnrTimer != nil && !time.Now().Before(rq.rnrEnd):
			rq.stopWaitingLocked()
			return nil, verbs.StatusRNRExceeded
		case !rq.waiting && rq.rnrRetries != rnrForever:
			wait := time.Duration(rq.rnrRetries) * rnrDelay
			rq.rnrEnd = time.Now().Add(wait)
			rq.rnrTimer = time.AfterFunc(wait, q.link.retryRecv)
		}
		rq.waiting = true
		return nil, verbs.StatusOK
	}
	if rq.waiting {
		rq.stopWaitingLocked()
	}
	e := rq.wqes.at(0)
	if n > len(e.buf) {
		q.failRecvLocked(verbs.StatusLocalLength)
		return nil, verbs.StatusRemoteInvalid
	}
	return e, verbs.StatusOK
}

// acquireRecvLocked acquires the memory of e, the oldest receive, or fails the queue pair and returns
// nil.
func (q *qp) acquireRecvLocked(e *recvWQE) *mkey {
	domain := q.pd
	if q.srq != nil {
		domain = q.srq.pd
	}
	mk := domain.acquireLocal(e.lkey, e.buf, verbs.AccessLocalWrite)
	if mk == nil {
		q.failRecvLocked(verbs.StatusLocalProtection)
	}
	return mk
}

// completeRecvLocked ends the oldest receive.
func (q *qp) completeRecvLocked(status verbs.Status, n int) {
	rq := &q.rq
	id := rq.wqes.at(0).id
	rq.wqes.pop()
	q.cq.add(q, id, status, uint32(n), rq.posted-rq.wqes.n, true)
}

func (q *qp) failRecvLocked(status verbs.Status) {
	q.fail()
	q.completeRecvLocked(status, 0)
}

// flushRecvs flushes the receive queue, and reports whether any of its flushes is still to be polled.
func (q *qp) flushRecvs() bool {
	rq := &q.rq
	rq.mu.Lock()
	defer rq.mu.Unlock()
	if q.srq != nil && q.dev.traits.LoseSRQRecv {
		return false
	}
	for rq.wqes.len() > rq.stranded {
		q.completeRecvLocked(verbs.StatusFlushed, 0)
		rq.flushing, rq.flushed = true, rq.posted-rq.wqes.n
	}
	return rq.flushesWaiting(&q.polled.recvs)
}
