package verbstest

import (
	"slices"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/verbs"
)

type auditCQ struct {
	verbs.CQ
	object
	failed atomic.Bool // which fails its QPs too

	qps map[uint32]*auditQP
	// Ghosts are closed QPs whose completions may linger. They go once a poll that started after
	// the close has emptied the queue.
	ghosts []*auditQP
	closes atomic.Uint64 // QPs closed
	swept  atomic.Uint64 // closes, at the start of the last poll that emptied the queue
}

func (cq *auditCQ) Poll(wcs []verbs.WC) (int, error) {
	if err := cq.enter("Poll"); err != nil {
		return 0, err
	}
	defer cq.leave()
	closes := cq.closes.Load()
	n, err := cq.CQ.Poll(wcs)
	if err != nil {
		cq.failed.Store(true)
	}
	sweep := n < len(wcs) && closes != cq.swept.Load()
	if n == 0 && !sweep {
		return n, err
	}
	cq.a.mu.Lock()
	defer cq.a.mu.Unlock()
	for i := range wcs[:n] {
		cq.completeLocked(&wcs[i])
	}
	if sweep {
		cq.swept.Store(closes)
		cq.ghosts = slices.DeleteFunc(cq.ghosts, func(g *auditQP) bool { return g.closedAt != 0 && g.closedAt <= closes })
	}
	return n, err
}

func (cq *auditCQ) completeLocked(wc *verbs.WC) {
	live := cq.qps[wc.QP]
	// If a ghost has the live QP's number and ids, a failure is more likely the ghost's.
	liveFirst := live != nil && (wc.Status == verbs.StatusOK || live.failed.Load())
	if liveFirst && live.completeLocked(wc) {
		return
	}
	for _, g := range cq.ghosts {
		if g.num == wc.QP && g.completeLocked(wc) {
			return
		}
	}
	if live != nil {
		if !liveFirst && live.completeLocked(wc) {
			return
		}
		for _, l := range [...]*ledger{&live.send, &live.recv} {
			if i, _ := l.index(wc); i >= 0 {
				cq.a.violateLocked("%#x completed out of order on QP %d", wc.ID, wc.QP)
				live.retireLocked(l, i+1)
				return
			}
		}
	}
	cq.a.violateLocked("QP %d completed %#x (%v), which awaits no completion", wc.QP, wc.ID, wc.Status)
}

// completeLocked retires what wc completes, if it can be the next completion of one of qp's queues.
func (qp *auditQP) completeLocked(wc *verbs.WC) bool {
	if recvs := qp.recv.outstanding(); len(recvs) > 0 && recvs[0].id == wc.ID {
		qp.retireLocked(&qp.recv, 1)
	} else if qp.noLateFlush && qp.send.overtakeReads(wc) {
		qp.retireLocked(&qp.send, 1)
	} else if i, inOrder := qp.send.index(wc); inOrder {
		qp.repeat.follow(wc, qp.noLateFlush && qp.send.outstanding()[i].read)
		qp.retireLocked(&qp.send, i+1)
	} else if s := qp.srq; s != nil && s.posted[wc.ID].seq != 0 {
		s.lastDone = max(s.lastDone, s.posted[wc.ID].seq)
		s.retireLocked(wc.ID)
	} else if !qp.repeat.take(wc) {
		return false
	}
	if wc.Status != verbs.StatusOK {
		qp.failed.Store(true)
	}
	return true
}

func (qp *auditQP) retireLocked(l *ledger, n int) {
	for ; n > 0; n-- {
		if qp.closedAt == 0 {
			qp.a.retireLocked(&l.reqs[l.head])
		}
		l.head++
	}
}

func (cq *auditCQ) Arm() error {
	if err := cq.enter("Arm"); err != nil {
		return err
	}
	defer cq.leave()
	return cq.CQ.Arm()
}

// Wait may overlap or follow Close, which is how it ends.
func (cq *auditCQ) Wait() error {
	err := cq.CQ.Wait()
	if err != nil {
		cq.failed.Store(true)
	}
	return err
}

func (cq *auditCQ) Close() error { return cq.end(cq.CQ.Close) }
