package verbstest

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/soft"
)

const (
	ms     = time.Millisecond
	perMs  = 1000 // bytes, at testRate
	oneWay = 20 * ms

	testRate = 1000 * perMs
)

// doneAt checks that a work request succeeds exactly that long after start.
func (e *end) doneAt(id uint64, start time.Time, after time.Duration) {
	e.r.Helper()
	time.Sleep(time.Until(start.Add(after - time.Microsecond)))
	e.r.poll()
	require.Negative(e.r, e.find(id&recvBit), "%#x completed early", id)
	time.Sleep(2 * time.Microsecond)
	e.r.poll()
	require.GreaterOrEqual(e.r, e.find(id&recvBit), 0, "%#x is late", id)
	e.expect(id, verbs.StatusOK)
}

// transfer returns a Read or a Write that keeps a path of testRate busy for d.
func (e *end) transfer(op verbs.Opcode, id uint64, peer *end, d time.Duration) verbs.SendWR {
	offset := bufSize + int(1-id%2)*100*perMs // apart from that of the id before
	wr := e.rdmaWR(op, e.slab.Bytes()[offset:][:d/ms*perMs], peer.slab, offset)
	wr.ID = id
	return wr
}

func TestShapeTimesEachKindOfWork(t *testing.T) {
	faulty(t, soft.Personality{}, func(r *rig, f *Faults) {
		c, s := r.pair(endConfig{}, endConfig{})
		f.Shape(testRate, oneWay)

		send := c.sendWR(0)
		send.Buf = c.buf(0)[:250]
		s.postRecv(s.recvWR(0))
		start := time.Now()
		c.post(send)
		s.doneAt(recvBit, start, ms/4+oneWay)
		c.doneAt(0, start, ms/4+2*oneWay)

		for i, op := range []verbs.Opcode{verbs.OpWrite, verbs.OpRead} {
			wr := s.transfer(op, 1, c, 50*ms)
			there := c.slab.Bytes()[bufSize:][:len(wr.Buf)]
			fill(wr.Buf, i)
			fill(there, i+2)
			start = time.Now()
			s.post(wr, s.transfer(op, 2, c, 30*ms))
			s.doneAt(1, start, 50*ms+2*oneWay)
			s.doneAt(2, start, 80*ms+2*oneWay)
			r.same(wr.Buf, there, "the transfer")
		}
	})
}

func TestLinksShareEachDirection(t *testing.T) {
	faulty(t, soft.Personality{}, func(r *rig, f *Faults) {
		c1, s1 := r.pair(endConfig{}, endConfig{})
		c2, s2 := r.pair(endConfig{}, endConfig{})
		f.Shape(testRate, oneWay)
		start := time.Now()
		c1.post(c1.transfer(verbs.OpWrite, 1, s1, 100*ms))
		c2.post(c2.transfer(verbs.OpWrite, 2, s2, 10*ms))
		s2.post(s2.transfer(verbs.OpWrite, 3, c2, 30*ms))
		c2.doneAt(2, start, 20*ms+2*oneWay)
		s2.doneAt(3, start, 30*ms+2*oneWay)
		c1.doneAt(1, start, 110*ms+2*oneWay)
	})
}

func TestSendPassesAReadAndCompletesAfterIt(t *testing.T) {
	faulty(t, soft.Personality{}, func(r *rig, f *Faults) {
		c, s := r.pair(endConfig{}, endConfig{})
		f.Shape(testRate, oneWay)
		s.postRecv(s.recvWR(0))
		start := time.Now()
		c.post(c.transfer(verbs.OpRead, 1, s, 100*ms), verbs.SendWR{ID: 2, Flags: verbs.SendSignaled})
		s.doneAt(recvBit, start, oneWay)
		c.doneAt(1, start, 100*ms+2*oneWay)
		c.expect(2, verbs.StatusOK)
	})
}

func TestShapeAppliesToWorkUnderWay(t *testing.T) {
	faulty(t, soft.Personality{}, func(r *rig, f *Faults) {
		c, s := r.pair(endConfig{}, endConfig{})
		f.Shape(testRate, 0)
		start := time.Now()
		c.post(c.transfer(verbs.OpWrite, 1, s, 100*ms), c.transfer(verbs.OpWrite, 2, s, 100*ms))
		time.Sleep(50 * ms)
		f.Shape(2*testRate, 0)
		c.doneAt(1, start, 75*ms)
		f.Shape(0, 0)
		c.post(c.transfer(verbs.OpWrite, 3, s, 100*ms))
		c.expect(2, verbs.StatusOK)
		c.expect(3, verbs.StatusOK)
		require.Less(r, time.Since(start), 76*ms)
	})
}

func TestFailureFlushesWhatHasNotCrossed(t *testing.T) {
	for _, p := range soft.Personalities() {
		t.Run(p.Name, func(t *testing.T) {
			p.MaxQPWR, p.MaxCQE, p.MaxReadDepth = 0, 0, 0 // the rig needs more
			faulty(t, p, func(r *rig, f *Faults) {
				c, s := r.pair(endConfig{}, endConfig{})
				c2, s2 := r.pair(endConfig{}, endConfig{})
				c3, s3 := r.pair(endConfig{}, endConfig{})
				f.Shape(testRate, oneWay)
				s.postRecv(s.recvWR(0))
				start := time.Now()
				c.post(c.transfer(verbs.OpWrite, 1, s, 5*ms), c.transfer(verbs.OpWrite, 2, s, 100*ms), c.sendWR(0))
				c2.post(c2.transfer(verbs.OpWrite, 1, s2, 50*ms))
				c3.post(c3.transfer(verbs.OpRead, 1, s3, 100*ms))
				time.Sleep(60 * ms)
				c.fail()
				c3.fail()
				c3.expect(1, verbs.StatusFlushed)
				c.expect(1, verbs.StatusOK)
				c.expect(2, verbs.StatusFlushed)
				c.expect(0, verbs.StatusFlushed)
				c2.doneAt(1, start, 80*ms+2*oneWay)
				r.quiet()
			})
		})
	}
}

func TestRefusedRequestFlushesThoseBehindIt(t *testing.T) {
	for _, p := range soft.Personalities() {
		t.Run(p.Name, func(t *testing.T) {
			p.MaxQPWR, p.MaxCQE, p.MaxReadDepth = 0, 0, 0 // the rig needs more
			faulty(t, p, func(r *rig, f *Faults) {
				c, s := r.pair(endConfig{}, endConfig{})
				f.Shape(testRate, oneWay)
				bad := c.transfer(verbs.OpWrite, 2, s, ms)
				bad.RKey++
				c.post(c.transfer(verbs.OpWrite, 1, s, ms), bad, c.transfer(verbs.OpWrite, 3, s, ms), c.sendWR(0))
				c.expect(1, verbs.StatusOK)
				c.expect(2, verbs.StatusRemoteAccess)
				c.expect(3, verbs.StatusFlushed)
				c.expect(0, verbs.StatusFlushed)
			})
		})
	}
}

func TestPathsAreShapedAndBrokenApart(t *testing.T) {
	faulty(t, soft.Personality{}, func(r *rig, f *Faults) {
		near, nearPeer := r.pair(endConfig{}, endConfig{})
		path := f.Path("far", r.ln.Addr().String())
		path.Shape(testRate, oneWay)
		r.target = "far"
		start := time.Now()
		c, s := r.join(endConfig{}, endConfig{})
		require.InDelta(r, 2*oneWay, time.Since(start), float64(ms), "a connect")
		c.sendTo(s, 0)

		start = time.Now()
		s.post(s.transfer(verbs.OpWrite, 1, c, 10*ms))
		near.sendTo(nearPeer, 0)
		require.Less(r, time.Since(start), ms)
		s.doneAt(1, start, 10*ms+2*oneWay)

		s.post(s.transfer(verbs.OpWrite, 2, c, ms))
		path.BlackHole()
		ctx, cancel := context.WithTimeout(r.ctx, 10*oneWay)
		defer cancel()
		_, err := r.newEnd(r.resolve(), endConfig{}).dial(ctx, r.params(endConfig{}))()
		require.ErrorIs(r, err, context.DeadlineExceeded)
		r.quiet()
		near.sendTo(nearPeer, 1)
		path.Restore()
		s.expect(2, verbs.StatusOK)

		require.Equal(r, 2, path.KillLinks())
		near.sendTo(nearPeer, 2)
	})
}

func TestShapedCompletionEndsAWait(t *testing.T) {
	faulty(t, soft.Personality{}, func(r *rig, f *Faults) {
		c, s := r.pair(endConfig{}, endConfig{})
		f.Shape(0, oneWay)
		start := time.Now()
		c.post(c.transfer(verbs.OpWrite, 1, s, ms))
		for {
			require.NoError(r, c.cq.Arm())
			if r.poll(); c.find(0) >= 0 {
				break
			}
			require.NoError(r, c.cq.Wait())
		}
		require.Equal(r, 2*oneWay, time.Since(start))
	})
}
