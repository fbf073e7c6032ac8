package verbstest

import (
	"slices"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/verbs"
)

type auditCQ struct {
	verbs.CQ
	object
	failed atomic.Bool // it has overrun or lost its device, which fails its QPs too

	qps map[uint32]*auditQP
	// lingering holds the closed QPs that may still have completions in the queue. Each is forgotten
	// once a poll that started after its close has emptied the queue.
	lingering []*auditQP
	closes    atomic.Uint64 // how many QPs have been closed
	swept     atomic.Uint64 // the value of closes at the start of the last poll that emptied the queue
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
		cq.lingering = slices.DeleteFunc(cq.lingering, func(old *auditQP) bool { return old.closedAt != 0 && old.closedAt <= closes })
	}
	return n, err
}

func (cq *auditCQ) completeLocked(wc *verbs.WC) {
	live := cq.qps[wc.QP]
	// A closed QP may have had the same number and IDs as the live one. A failure is then more likely
	// the closed one's.
	liveFirst := live != nil && (wc.Status == verbs.StatusOK || live.failed.Load())
	if liveFirst && live.completeLocked(wc) {
		return
	}
	for _, old := range cq.lingering {
		if old.num == wc.QP && old.completeLocked(wc) {
			return
		}
	}
	if live != nil {
		if !liveFirst && live.completeLocked(wc) {
			return
		}
		for _, wq := range [...]*workQueue{&live.send, &live.recv} {
			if i, _ := wq.index(wc); i >= 0 {
				cq.a.violateLocked("%#x completed out of order on QP %d", wc.ID, wc.QP)
				live.retireLocked(wq, i+1)
				return
			}
		}
	}
	cq.a.violateLocked("QP %d completed %#x (%v), which awaits no completion", wc.QP, wc.ID, wc.Status)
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
