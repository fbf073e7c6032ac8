package verbstest

import (
	"os"
	"runtime"

	"github.com/goxprt/xprt/verbs"
)

// Both queues are full, and the CQ has room for exactly their sum. On iWARP it has one more entry,
// since siw may flush one Read twice.
func checkFlush(r *rig) {
	repeats := 0
	if r.iwarp() {
		repeats = 1
	}
	c, s := r.pair(endConfig{cqSize: 2*r.depth + repeats}, endConfig{})
	c.postRecv(c.allRecvs()[:r.depth]...)
	// The peer has no receive, so the Reads behind the Send cannot succeed. On iWARP the Send ends the
	// connection, so all go in one post, and any one of them may get the error.
	wrs := []verbs.SendWR{c.sendWR(0)}
	for i := 1; i < r.depth; i++ {
		wr := c.rdmaWR(verbs.OpRead, c.buf(i), s.slab, 0)
		wr.ID, wr.Flags = uint64(i), verbs.SendFlags(i%2)*verbs.SendSignaled
		wrs = append(wrs, wr)
	}
	c.post(wrs...)
	r.must(c.qp.SetError(), "SetError")
	r.pause() // so that a repeat is there with the flush that it repeats
	failure := []verbs.Status{verbs.StatusFlushed}
	if r.iwarp() {
		failure = append(failure, verbs.StatusRNRExceeded, verbs.StatusRetryExceeded)
	}
	for i := range r.depth {
		want := failure
		if i == 0 {
			want = append(want, verbs.StatusOK) // it may have left already
		}
		if c.expect(uint64(i), want...).Status != verbs.StatusOK {
			failure = []verbs.Status{verbs.StatusFlushed}
		}
		if next := c.find(0); i > 0 && repeats > 0 && next >= 0 && c.cq.got[next].ID == uint64(i) {
			c.expect(uint64(i), verbs.StatusFlushed)
			repeats--
		}
	}
	for i := range r.depth {
		c.expect(recvBit|uint64(i), verbs.StatusFlushed)
	}
	r.must(c.qp.SetError(), "SetError again")
	r.quiet()
}

func checkFlushUnconnected(r *rig) {
	c := r.newEnd(r.resolve(), endConfig{})
	c.postRecv(c.recvWR(0), c.recvWR(1))
	r.must(c.qp.SetError(), "SetError")
	c.expect(recvBit, verbs.StatusFlushed)
	c.expect(recvBit|1, verbs.StatusFlushed)
	c.postLate()
}

func checkPostAfterError(r *rig) {
	c, _ := r.pair(endConfig{}, endConfig{})
	r.must(c.qp.SetError(), "SetError")
	c.postLate()
}

// postLate posts in the error state. What the QP takes must flush, with its Drainer if it has one.
// With NoLateFlush it need not, but cannot succeed, and closing the QP gives it back.
func (e *end) postLate() {
	e.r.Helper()
	if _, ok := e.qp.(verbs.Drainer); ok && e.r.attr.NoLateFlush {
		e.r.Error("the device claims NoLateFlush, but its QP is a Drainer")
	}
	for i := range 2 {
		recv := e.recvWR(i)
		send := verbs.SendWR{ID: uint64(i), Op: verbs.OpWrite, Flags: verbs.SendSignaled}
		sends, sendErr := e.qp.PostSend([]verbs.SendWR{send})
		recvs, recvErr := e.qp.PostRecv([]verbs.RecvWR{recv})
		if (sends == 1) != (sendErr == nil) || (recvs == 1) != (recvErr == nil) {
			e.r.Fatalf("counts and errors disagree: PostSend = %d, %v; PostRecv = %d, %v", sends, sendErr, recvs, recvErr)
		}
		if d, ok := e.qp.(verbs.Drainer); ok {
			e.r.must(d.Drain(), "Drain")
			e.r.must(d.Drain(), "Drain again")
		}
		if e.r.attr.NoLateFlush {
			continue
		}
		if sends == 1 {
			e.expect(send.ID, verbs.StatusFlushed)
		}
		if recvs == 1 {
			e.expect(recv.ID, verbs.StatusFlushed)
		}
	}
	if e.r.attr.NoLateFlush {
		e.r.pause()
		e.r.release(e.qp)
		e.r.poll()
		for _, kind := range []uint64{0, recvBit} {
			for i := uint64(0); i < 2 && e.find(kind) >= 0; i++ {
				e.expect(kind|i, verbs.StatusFlushed)
			}
		}
		e.r.release(e.slab)
	}
	e.r.quiet()
}

// A closed QP leaves at most its own completions behind, and its resources serve the next one.
func checkClosedQP(r *rig) {
	c, s := r.pair(endConfig{}, endConfig{})
	s.cq.paused = true
	s.postRecv(s.recvWR(0), s.recvWR(1))
	s.fail()
	r.release(s.qp)
	events := s.count.Load()
	c.post(c.sendWR(0))
	r.must(c.ep.Disconnect(), "disconnect")

	s.cq.paused = false
	r.pause()
	for i := 0; s.find(recvBit) >= 0; i++ {
		s.expect(recvBit|uint64(i), verbs.StatusFlushed)
	}
	if len(s.cq.got) > 0 {
		r.Fatalf("completions of no request: %+v", s.cq.got)
	}
	r.untouched(s.recvWR(0).Buf)
	r.release(s.ep)

	c2, s2 := r.pair(endConfig{}, endConfig{beside: s})
	s2.sendTo(c2, 0)
	if s.count.Load() != events {
		r.Error("OnEvent was called after the QP was closed")
	}
}

func checkCloseOrder(r *rig) {
	c, s := r.pair(endConfig{}, endConfig{srqDepth: min(4, r.attr.MaxSRQWR)})
	if s.cq.Close() == nil {
		r.Fatal("a CQ was closed while a QP used it")
	}
	if s.srq != nil && s.srq.Close() == nil {
		r.Fatal("an SRQ was closed while a QP used it")
	}
	if s.pd.Close() == nil {
		r.Fatal("a PD was closed while a QP used it")
	}
	c.sendTo(s, 0) // the refusals did no harm

	pd := r.allocPD(c.ep.Device())
	r.register(pd, page, 0)
	if pd.Close() == nil {
		r.Fatal("a PD was closed while it had a region")
	}
}

func checkLeaks(r *rig) {
	cycle := func() {
		c, s := r.pair(endConfig{}, endConfig{srqDepth: min(4, r.attr.MaxSRQWR)})
		s.sendTo(c, 0)
		connected := r.newEnd(r.resolve(), endConfig{}).dial(r.ctx, r.params(endConfig{}))
		ep, _ := r.next()
		r.release(ep)
		_, err := connected()
		r.rejected(err, nil)
		r.resolve() // and never connected
		r.close()
	}
	cycle() // opens what libraries and the runtime keep for good
	goroutines, files := runtime.NumGoroutine(), openFiles()
	for range 8 {
		cycle()
	}
	defer func() {
		if r.Failed() {
			r.Logf("goroutines: %d, then %d; descriptors: %d, then %d", goroutines, runtime.NumGoroutine(), files, openFiles())
		}
	}()
	r.until("goroutines and descriptors to be released", func() bool {
		return runtime.NumGoroutine() <= goroutines && openFiles() <= files
	})
}

// openFiles counts the process's descriptors, on systems that list them.
func openFiles() int {
	entries, _ := os.ReadDir("/proc/self/fd")
	return len(entries)
}
