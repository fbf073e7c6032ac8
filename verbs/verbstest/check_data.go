package verbstest

import (
	"bytes"
	"runtime"
	"testing"
	"time"

	"github.com/goxprt/xprt/verbs"
)

// sizes straddle the usual packet and page boundaries.
var sizes = []int{0, 1, 63, 1024, 1025, 4096, 4097, 65537, 300_000}

const bulk = 300_016 // holds the largest size at an odd offset, with a guard byte each side

func checkSendRecv(r *rig) {
	c, s := r.pair(endConfig{}, endConfig{})
	for _, way := range [][2]*end{{c, s}, {s, c}} {
		from, to := way[0], way[1]
		src, dst := r.register(from.pd, bulk, 0), r.register(to.pd, bulk, verbs.AccessLocalWrite)
		for i, n := range sizes {
			clear(dst.Bytes())
			to.postRecv(verbs.RecvWR{ID: recvBit | 7, Buf: dst.Bytes()[1:][:max(n, 1)], LKey: dst.LKey()})
			wr := verbs.SendWR{ID: recvBit - 1, Flags: verbs.SendSignaled}
			if n > 0 {
				wr.Buf, wr.LKey = fill(src.Bytes()[3:][:n], i), src.LKey()
			}
			from.do(wr)
			if wc := to.expect(recvBit|7, verbs.StatusOK); int(wc.Len) != n {
				r.Fatalf("received %d bytes of %d", wc.Len, n)
			}
			r.same(dst.Bytes()[:n+2], guarded(wr.Buf), "message between its guard bytes")
		}
	}
	r.quiet()
}

func guarded(b []byte) []byte { return append(append([]byte{0}, b...), 0) }

// This posts full batches, both ways at once, several times round the queues.
func checkOrder(r *rig) {
	c, s := r.pair(endConfig{}, endConfig{})
	sends, recvs := make([]verbs.SendWR, r.depth), make([]verbs.RecvWR, r.depth)
	for base := 0; base < 5*r.depth; base += r.depth {
		for _, e := range []*end{c, s} {
			for i := range recvs {
				recvs[i] = e.recvWR(base + i)
			}
			e.postRecv(recvs...)
			clear(recvs) // the provider does not keep them
		}
		for _, e := range []*end{c, s} {
			for i := range sends {
				sends[i] = e.sendWR(base + i)
			}
			e.post(sends...)
			clear(sends)
		}
		for _, e := range []*end{c, s} {
			for i := base; i < base+r.depth; i++ {
				e.expect(uint64(i), verbs.StatusOK)
				e.received(i, i)
			}
		}
	}
	c.post()
	c.postRecv()
	r.quiet()
}

func checkInline(r *rig) {
	c, s := r.pair(endConfig{}, endConfig{})
	n := min(c.qp.MaxInline(), bufSize) // may be 0
	buf := make([]byte, n)              // not registered
	write := c.rdmaWR(verbs.OpWrite, fill(buf, 1), s.slab, 0)
	write.LKey, write.Flags = 0, verbs.SendInline
	s.postRecv(s.recvWR(0))
	c.post(write)
	c.post(verbs.SendWR{ID: 1, Buf: fill(buf, 2), Flags: verbs.SendInline | verbs.SendSignaled})
	clear(buf)
	c.expect(1, verbs.StatusOK)
	wc := s.expect(recvBit, verbs.StatusOK)
	r.same(s.buf(0)[:n], fill(buf, 1), "inline Write")
	r.same(s.recvWR(0).Buf[:wc.Len], fill(buf, 2), "inline Send")
}

// One completion frees the entries of the unsignalled requests before it.
func checkUnsignalled(r *rig) {
	c, s := r.pair(endConfig{}, endConfig{})
	for base := 0; base < 4*r.depth; base += r.depth {
		last := base + r.depth - 1
		for i := base; i <= last; i++ {
			s.postRecv(s.recvWR(i))
			wr := c.sendWR(i)
			if i != last {
				wr.Flags = 0
			}
			c.post(wr)
		}
		c.expect(uint64(last), verbs.StatusOK)
		for i := base; i <= last; i++ {
			s.received(i, i)
		}
	}
	r.quiet()
}

func checkReadWrite(r *rig) {
	c, s := r.pair(endConfig{}, endConfig{})
	for _, way := range [][2]*end{{c, s}, {s, c}} {
		from, to := way[0], way[1]
		src, back := r.register(from.pd, bulk, 0), r.register(from.pd, bulk, verbs.AccessLocalWrite|verbs.AccessReadTarget)
		remote := r.register(to.pd, bulk, allAccess)
		from.do(verbs.SendWR{Op: verbs.OpWrite, Flags: verbs.SendSignaled}) // empty: needs no keys
		for i, n := range sizes[1:] {
			write := from.rdmaWR(verbs.OpWrite, fill(src.Bytes()[:n], i), remote, 5)
			write.LKey, write.Flags = src.LKey(), 0
			read := from.rdmaWR(verbs.OpRead, back.Bytes()[1:][:n+2], remote, 4)
			read.ID, read.LKey = 1, back.LKey()
			from.post(write, read)
			from.expect(1, verbs.StatusOK)
			r.same(read.Buf, guarded(write.Buf), "what was written, read back")
		}
		// More Reads than may be in progress wait their turn.
		targets := r.register(from.pd, r.depth*bufSize, verbs.AccessLocalWrite|verbs.AccessReadTarget)
		target := func(i int) []byte { return targets.Bytes()[i*bufSize:][:bufSize] }
		for i := range r.depth {
			read := from.rdmaWR(verbs.OpRead, target(i), remote, i*bufSize)
			read.ID, read.LKey = uint64(i), targets.LKey()
			from.post(read)
		}
		for i := range r.depth {
			from.expect(uint64(i), verbs.StatusOK)
			r.same(target(i), remote.Bytes()[i*bufSize:][:bufSize], "Read")
		}
	}
	r.quiet() // the target of a Read or Write gets no completion
}

func checkWriteThenSend(r *rig) {
	c, s := r.pair(endConfig{}, endConfig{})
	src, dst := r.register(c.pd, bulk, 0), r.register(s.pd, bulk, allAccess)
	write := c.rdmaWR(verbs.OpWrite, fill(src.Bytes(), 3), dst, 0)
	write.LKey, write.Flags = src.LKey(), 0
	s.postRecv(s.recvWR(1))
	c.post(write, c.sendWR(1))
	s.received(1, 1)
	r.same(dst.Bytes(), src.Bytes(), "the Write, when the Send behind it arrived")
	c.expect(1, verbs.StatusOK)
}

// A request behind a Read completes after it, and so also says that the Read's data is in place.
func checkReadThenSend(r *rig) {
	c, s := r.pair(endConfig{}, endConfig{})
	src, dst := r.register(s.pd, bulk, allAccess), r.register(c.pd, bulk, verbs.AccessLocalWrite|verbs.AccessReadTarget)
	for i := range 8 {
		fill(src.Bytes(), i)
		read := c.rdmaWR(verbs.OpRead, dst.Bytes(), src, 0)
		read.ID, read.LKey = readID, dst.LKey()
		signaled, send := i&1 == 0, i&2 == 0
		if !signaled {
			read.Flags = 0
		}
		behind := verbs.SendWR{ID: uint64(i), Op: verbs.OpWrite, Flags: verbs.SendSignaled}
		if send {
			behind = c.sendWR(i)
			s.postRecv(s.recvWR(i))
		}
		c.post(read, behind)
		if signaled {
			c.expect(read.ID, verbs.StatusOK)
		}
		c.expect(behind.ID, verbs.StatusOK)
		r.same(dst.Bytes(), src.Bytes(), "the Read, when the request behind it completed")
		if send {
			s.received(i, i)
		}
	}
	r.quiet()
}

func checkNoAllocation(r *rig) {
	c, s := r.pair(endConfig{}, endConfig{})
	sends, recvs, wcs := []verbs.SendWR{c.sendWR(0)}, []verbs.RecvWR{s.recvWR(0)}, make([]verbs.WC, 4)
	deadline := time.Now().Add(waitLimit)
	allocs := testing.AllocsPerRun(100, func() {
		_, err1 := s.qp.PostRecv(recvs)
		_, err2 := c.qp.PostSend(sends)
		for left := 2; left > 0; runtime.Gosched() {
			for _, e := range [...]*end{c, s} {
				n, err := e.cq.Poll(wcs)
				if left -= n; err1 != nil || err2 != nil || err != nil || time.Now().After(deadline) {
					r.Fatalf("%d completions to go; errors: %v, %v, %v", left, err1, err2, err)
				}
			}
			if left > 0 {
				time.Sleep(time.Microsecond) // lets the netpoller run on the one processor
			}
		}
	})
	if allocs > 0 {
		r.Errorf("posting and polling one message allocates %v times", allocs)
	}
}

// partial checks the result of posting more than a queue of the given depth can hold. Devices may
// round the depth up.
func (r *rig) partial(n int, err error, depth int) {
	r.Helper()
	r.is(err, verbs.ErrQueueFull, "overfill the queue")
	if n < depth || n >= numBufs {
		r.Fatalf("a queue of depth %d took %d of %d work requests", depth, n, numBufs)
	}
}

func (e *end) allRecvs() []verbs.RecvWR {
	wrs := make([]verbs.RecvWR, numBufs)
	for i := range wrs {
		wrs[i] = e.recvWR(i)
	}
	return wrs
}

func checkPartialRecvPost(r *rig) {
	c, _ := r.pair(endConfig{recvDepth: 3}, endConfig{})
	n, err := c.qp.PostRecv(c.allRecvs())
	r.partial(n, err, 3)
	c.fail()
	for i := range n {
		c.expect(recvBit|uint64(i), verbs.StatusFlushed)
	}
	r.quiet()
}

func checkPartialSendPost(r *rig) {
	c, s := r.pair(endConfig{sendDepth: 3}, endConfig{})
	wrs := make([]verbs.SendWR, numBufs)
	for i := range wrs {
		wrs[i] = c.rdmaWR(verbs.OpRead, c.buf(i), s.slab, 0)
		wrs[i].ID = uint64(i)
	}
	n, err := c.qp.PostSend(wrs)
	r.partial(n, err, 3)
	for i := range n {
		c.expect(uint64(i), verbs.StatusOK)
	}
	r.quiet()
	c.do(wrs[n]) // a full queue does the QP no harm
}

func checkRNRWaits(r *rig) {
	if r.iwarp() {
		r.lacks("RNR retries")
	}
	c, s := r.pair(endConfig{}, endConfig{})
	c.post(c.sendWR(0), c.sendWR(1))
	r.pause()
	s.postRecv(s.recvWR(0), s.recvWR(1))
	for i := range 2 {
		s.received(i, i)
		c.expect(uint64(i), verbs.StatusOK)
	}
}

func checkRNRFails(r *rig) {
	r.sub("Server", func(r *rig) {
		c, s := r.pair(endConfig{}, endConfig{noRNR: true})
		c.expectRefused(s, c.sendWR(0), verbs.StatusRNRExceeded)
	})
	r.sub("Client", func(r *rig) {
		c, s := r.pair(endConfig{noRNR: true}, endConfig{})
		s.expectRefused(c, s.sendWR(0), verbs.StatusRNRExceeded)
	})
}

func checkMessageTooLong(r *rig) {
	c, s := r.pair(endConfig{}, endConfig{})
	recv := s.recvWR(0)
	whole := recv.Buf
	recv.Buf = whole[:4]
	s.postRecv(recv)
	c.expectRefused(s, c.sendWR(0), verbs.StatusRemoteInvalid, verbs.StatusOther)
	// Soft-RoCE reports the status that it sent to the peer, or a malformed request.
	s.expect(recv.ID, verbs.StatusLocalLength, verbs.StatusRemoteInvalid, verbs.StatusOther)
	r.same(whole[4:], bytes.Repeat([]byte{0}, bufSize-4), "memory behind the receive buffer")
}
