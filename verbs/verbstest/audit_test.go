package verbstest

import (
	"fmt"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/soft"
)

func testRig(t *testing.T, p verbs.Provider) *rig {
	return newRig(t, p, "test", verbs.DeviceAttr{MaxQPWR: 64, MaxCQE: 256, MaxSRQWR: 64, MaxReadDepth: 4})
}

// forged is a CQ that returns what it is told to.
type forged struct {
	verbs.CQ
	wcs []verbs.WC
}

func (f *forged) Poll(wcs []verbs.WC) (int, error) {
	n := copy(wcs, f.wcs)
	f.wcs = f.wcs[n:]
	return n, nil
}

func (e *end) forge(ids ...uint64) {
	cq := e.cq.CQ.(*auditCQ)
	f := &forged{CQ: cq.CQ}
	for _, id := range ids {
		f.wcs = append(f.wcs, verbs.WC{ID: id, QP: e.num})
	}
	cq.CQ = f
	e.r.poll()
}

func TestAuditCatches(t *testing.T) {
	sentinel := func(wr verbs.RecvWR) verbs.RecvWR { wr.Sentinel = true; return wr }
	withID := func(wr verbs.RecvWR, id uint64) verbs.RecvWR { wr.ID = recvBit | id; return wr }
	const owned = "was posted while the device owns its buffer"
	// c has receives of its own and s an SRQ. A Send stays outstanding, as neither has a receive.
	tests := []struct {
		name, want string
		do         func(r *rig, c, s *end)
	}{
		{"receive after sentinel", "after the sentinel on the receive queue", func(_ *rig, c, _ *end) {
			c.postRecv(sentinel(c.recvWR(0)))
			c.postRecv(c.recvWR(1))
		}},
		{"second sentinel", "after the sentinel on the receive queue", func(_ *rig, c, _ *end) {
			c.postRecv(sentinel(c.recvWR(0)))
			c.postRecv(sentinel(c.recvWR(1)))
		}},
		{"send behind sentinel in one batch", "after the sentinel on the send queue", func(_ *rig, c, _ *end) {
			c.post(verbs.SendWR{Op: verbs.OpWrite, Flags: verbs.SendSentinel}, c.sendWR(1))
		}},
		{"receive twice", owned, func(_ *rig, c, _ *end) { c.postRecv(c.recvWR(0), withID(c.recvWR(0), 1)) }},
		{"send twice", owned, func(_ *rig, c, _ *end) { c.post(c.sendWR(0), c.sendWR(0)) }},
		{"send of read-only data twice", owned, func(r *rig, c, _ *end) { c.sendTwice(r, []byte("data")) }},
		{"one byte of overlap, across chunks", owned, func(_ *rig, c, _ *end) {
			all := c.slab.Bytes()
			c.postRecv(verbs.RecvWR{ID: recvBit, Buf: all[:200_000], LKey: c.slab.LKey()})
			c.post(verbs.SendWR{Buf: all[199_999:200_010], LKey: c.slab.LKey()})
		}},
		{"overlap through another region", owned, func(r *rig, c, _ *end) {
			mr, err := c.pd.Register(c.slab.Bytes(), verbs.AccessLocalWrite)
			r.must(err, "register")
			r.own(rankWindow, mr)
			c.postRecv(c.recvWR(0), verbs.RecvWR{ID: recvBit | 1, Buf: c.recvWR(0).Buf, LKey: mr.LKey()})
		}},
		{"reuse of an unsignalled send's buffer", owned, func(_ *rig, c, s *end) {
			wr := c.sendWR(0)
			wr.Flags = 0
			s.postRecv(s.recvWR(0))
			c.post(wr)
			s.received(0, 0)
			c.post(wr)
		}},
		{"SRQ receive twice", owned, func(_ *rig, _, s *end) { s.postRecv(s.recvWR(0), s.recvWR(0)) }},
		{"SRQ receive reused with its QP open", owned, func(_ *rig, _, s *end) {
			s.postRecv(s.recvWR(0), s.recvWR(1))
			s.forge(recvBit | 1)
			s.postRecv(withID(s.recvWR(0), 2))
		}},
		{"SRQ receive reused before it is overtaken", owned, func(r *rig, _, s *end) {
			s.postRecv(s.recvWR(0))
			r.release(s.qp)
			s.postRecv(s.recvWR(0))
		}},
		{"changed while sent", "was changed while the device owned it", func(_ *rig, c, s *end) {
			c.post(c.sendWR(0))
			c.buf(0)[3]++
			s.postRecv(s.recvWR(0))
			c.take(0)
		}},
		{"deregistered while posted", "deregistered while the device owns", func(r *rig, c, _ *end) {
			c.postRecv(c.recvWR(0))
			r.release(c.slab)
		}},
		{"stale key", "not in an open region", func(r *rig, c, _ *end) {
			mr, _ := r.registerMiddle(c.pd, verbs.AccessLocalWrite)
			wr := verbs.RecvWR{ID: recvBit, Buf: mr.Bytes(), LKey: mr.LKey()}
			r.release(mr)
			c.postRecv(wr)
		}},
		{"closed without a flush", "never moved to the error state", func(r *rig, c, _ *end) {
			c.postRecv(c.recvWR(0))
			r.release(c.qp)
		}},
		{"completion of nothing", "awaits no completion", func(_ *rig, c, _ *end) { c.forge(7) }},
		{"completed twice", "awaits no completion", func(_ *rig, _, s *end) {
			s.postRecv(s.recvWR(0))
			s.forge(recvBit, recvBit)
		}},
		{"receives out of order", "out of order", func(_ *rig, c, _ *end) {
			c.postRecv(c.recvWR(0), c.recvWR(1))
			c.forge(recvBit | 1)
		}},
		{"signalled send skipped", "out of order", func(_ *rig, c, _ *end) {
			c.post(c.sendWR(0), c.sendWR(1))
			c.forge(1)
		}},
		{"post on a closed QP", "PostSend on a closed QP", func(r *rig, c, _ *end) {
			r.release(c.qp)
			_, err := c.qp.PostSend(nil)
			r.is(err, verbs.ErrClosed, "post")
		}},
		{"poll of a closed CQ", "Poll on a closed CQ", func(r *rig, c, _ *end) {
			r.release(c.qp)
			r.release(c.cq.CQ)
			_, _ = c.cq.Poll(nil)
		}},
		{"bind of a closed window", "a bind on a closed Window", func(r *rig, c, _ *end) {
			p := c.newWindow()
			r.release(p.w)
			_, _ = c.qp.PostSend([]verbs.SendWR{{Op: verbs.OpBind, Bind: &verbs.Bind{Window: p.w, Region: p.mr}}})
		}},
		{"closed twice", "Close on a closed QP", func(r *rig, c, _ *end) {
			r.release(c.qp)
			_ = c.qp.Close()
		}},
		{"closed during a call", "closed during another call", func(r *rig, c, _ *end) {
			c.cq.CQ.(*auditCQ).a.inner.(*Faults).SetHook(func(call Call) error {
				if call.Name == "QP.SetError" && call.QP == c.num {
					r.release(c.qp)
				}
				return nil
			})
			_ = c.qp.SetError()
		}},
		{"endpoint before its QP", "Endpoint was closed before the objects that use it", func(r *rig, c, _ *end) {
			c.ep.(*auditEndpoint).Endpoint = lenient{c.ep.(*auditEndpoint).Endpoint}
			r.release(c.ep)
		}},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			a := Audit(Inject(soft.NewMem(soft.Personality{})))
			r := testRig(t, a)
			c, s := r.pair(endConfig{}, endConfig{srqDepth: 8})
			require.NoError(t, a.Err())
			tt.do(r, c, s)
			require.ErrorContains(t, a.Err(), tt.want)
			require.ErrorContains(t, a.Close(), "audit_test.go:", "the report says where")
		})
	}
}

// lenient is an endpoint whose provider does not check the order of closing.
type lenient struct{ verbs.Endpoint }

func (lenient) Close() error { return nil }

func TestAuditReportsLeaksAndCounts(t *testing.T) {
	a := Audit(soft.NewMem(soft.Personality{}))
	r := testRig(t, a)
	c, _ := r.pair(endConfig{}, endConfig{srqDepth: 4})
	c.newWindow()
	c.postRecv(c.recvWR(0), c.recvWR(1))
	all := Counts{Listeners: 1, Endpoints: 2, PDs: 2, CQs: 2, QPs: 2, SRQs: 1, MRs: 3, Windows: 1, Bytes: 4*numBufs*bufSize + page}
	require.Equal(t, Stats{Open: all, Made: all, Posted: 4, Outstanding: 2}, a.Stats())
	require.NoError(t, a.Err())
	for _, kind := range []string{"Listener", "Endpoint", "PD", "CQ", "QP", "SRQ", "MR", "Window"} {
		require.Regexp(t, `leaked \d `+kind+`, made at`, a.Close().Error())
	}
	r.close()
	require.NoError(t, a.Close())
	require.Equal(t, Stats{Made: all, Posted: 4, Reclaimed: 2}, a.Stats())
}

// recorder is a test that keeps its failures and cleanups to itself.
type recorder struct {
	testing.TB
	log      string
	failed   bool
	cleanups []func()
}

func (r *recorder) Cleanup(f func())             { r.cleanups = append(r.cleanups, f) }
func (r *recorder) Failed() bool                 { return r.failed }
func (r *recorder) Logf(format string, a ...any) { r.log += fmt.Sprintf(format, a...) }
func (r *recorder) Error(a ...any)               { r.failed, r.log = true, r.log+fmt.Sprint(a...) }

func TestAuditedFailsItsTest(t *testing.T) {
	rec := &recorder{TB: t}
	ln, err := Audited(rec, soft.NewMem(soft.Personality{})).Listen("x", verbs.ListenOptions{})
	require.NoError(t, err)
	require.NoError(t, ln.Close())
	rec.cleanups[0]()
	require.False(t, rec.failed)
	for range maxReported + 3 {
		require.Error(t, ln.Close())
	}
	rec.cleanups[0]()
	require.Contains(t, rec.log, "and 3 more violations")
}

// sendTwice posts two Sends of data, from a region that no device may write.
func (e *end) sendTwice(r *rig, data []byte) {
	mr, err := e.pd.Register(data, 0)
	r.must(err, "register")
	r.own(rankWindow, mr)
	e.post(verbs.SendWR{ID: 0, Buf: data, LKey: mr.LKey()}, verbs.SendWR{ID: 1, Buf: data, LKey: mr.LKey()})
}

func TestAuditAllows(t *testing.T) {
	run := func(name string, p soft.Personality, do func(r *rig, a *Auditor)) {
		t.Run(name, func(t *testing.T) {
			a := Audited(t, soft.NewMem(p))
			do(testRig(t, a), a)
		})
	}
	for _, purge := range []bool{false, true} {
		run(fmt.Sprint("a reused number and ids, purging ", purge), soft.Personality{ReuseQPNums: true, PurgeOnClose: purge}, func(r *rig, a *Auditor) {
			old := r.newEnd(r.resolve(), endConfig{})
			old.postRecv(old.recvWR(0))
			old.fail()
			r.release(old.qp)
			e := r.newEnd(r.resolve(), endConfig{beside: old})
			require.Equal(r, old.num, e.num)
			e.postRecv(e.recvWR(0))
			r.poll()
			require.EqualValues(r, 1, a.Stats().Outstanding)
			e.fail()
			r.poll()
			require.Zero(r, a.Stats().Outstanding)
			require.EqualValues(r, 1, a.Stats().Reclaimed)
			require.Empty(r, e.cq.CQ.(*auditCQ).lingering)
		})
	}
	run("a lost SRQ receive posted again", soft.Personality{LoseSRQRecv: true, NoLastWQE: true}, func(r *rig, a *Auditor) {
		clients, servers, _ := r.sharing()
		s := servers[1]
		s.postRecv(s.recvWR(0), s.recvWR(1))
		servers[0].fail()
		clients[0].post(clients[0].sendWR(0))
		r.release(servers[0].qp)
		clients[1].do(clients[1].sendWR(1))
		s.received(1, 1)
		clients[1].sendTo(s, 0)
		require.EqualValues(r, 1, a.Stats().Recovered)
	})
	run("a refused sentinel offered again", soft.Personality{LatePosts: soft.LateRefused}, func(r *rig, a *Auditor) {
		e := r.newEnd(r.resolve(), endConfig{})
		e.fail()
		for range 2 {
			_, err := e.qp.PostSend([]verbs.SendWR{{Op: verbs.OpWrite, Flags: verbs.SendSentinel}})
			require.Error(r, err)
		}
		require.Zero(r, a.Stats().Posted)
	})
	run("Sends of the same read-only zeros", soft.Personality{}, func(r *rig, _ *Auditor) {
		c, s := r.pair(endConfig{}, endConfig{})
		s.postRecv(s.recvWR(0), s.recvWR(1))
		c.sendTwice(r, make([]byte, 8))
	})
	run("Writes from one source", soft.Personality{}, func(r *rig, _ *Auditor) {
		c, s := r.pair(endConfig{}, endConfig{})
		c.post(c.rdmaWR(verbs.OpWrite, c.buf(0), s.slab, 0), c.rdmaWR(verbs.OpWrite, c.buf(0), s.slab, bufSize))
	})
}

func TestAuditExcusesLostWorkOnlyWithNoLateFlush(t *testing.T) {
	for name, c := range map[string]struct {
		late soft.LatePosts
		fail bool
		want Stats
	}{
		"lost":         {soft.LateLost, true, Stats{Abandoned: 1}},
		"stranded":     {soft.LateStranded, true, Stats{Reclaimed: 1}},
		"never failed": {soft.LateLost, false, Stats{Reclaimed: 1, Violations: 1}},
	} {
		t.Run(name, func(t *testing.T) {
			a := Audit(soft.NewMem(soft.Personality{LatePosts: c.late}))
			r := testRig(t, a)
			e := r.newEnd(r.resolve(), endConfig{})
			if c.fail {
				e.fail()
			}
			e.postRecv(e.recvWR(0))
			r.release(e.qp)
			next := r.newEnd(r.resolve(), endConfig{beside: e})
			next.postRecv(next.recvWR(0)) // the same buffer
			got := a.Stats()
			require.Equal(t, c.want, Stats{Abandoned: got.Abandoned, Reclaimed: got.Reclaimed, Violations: got.Violations})
		})
	}
}

func TestAuditExcusesOneRepeatedFlush(t *testing.T) {
	const send, first, second = 0, 1, 2
	for name, c := range map[string]struct {
		late       soft.LatePosts
		flushed    []uint64
		violations int64
	}{
		"of a Read":          {soft.LateLost, []uint64{send, first, first, second}, 0},
		"on another device":  {soft.LateFlushed, []uint64{send, first, first, second}, 1},
		"of a Send":          {soft.LateLost, []uint64{send, send, first, second}, 1},
		"after a later Read": {soft.LateLost, []uint64{send, first, second, first}, 1},
		"of two Reads":       {soft.LateLost, []uint64{send, first, first, second, second}, 1},
	} {
		t.Run(name, func(t *testing.T) {
			a := Audit(soft.NewMem(soft.Personality{LatePosts: c.late}))
			r := testRig(t, a)
			e, s := r.pair(endConfig{}, endConfig{})
			e.post(e.sendWR(send)) // finds no receive, and holds up the Reads
			for _, id := range []int{first, second} {
				wr := e.rdmaWR(verbs.OpRead, e.buf(id), s.slab, 0)
				wr.ID = uint64(id)
				e.post(wr)
			}
			cq := e.cq.CQ.(*auditCQ)
			f := &forged{CQ: cq.CQ}
			for _, id := range c.flushed {
				f.wcs = append(f.wcs, verbs.WC{ID: id, QP: e.num, Status: verbs.StatusFlushed})
			}
			cq.CQ = f
			r.poll()
			require.Equal(t, c.violations, a.Stats().Violations, a.Err())
		})
	}
}

func TestAuditLetsAFailureOvertakeReads(t *testing.T) {
	const blocker, read, send = 0, 1, 2
	var (
		blockerDone = verbs.WC{ID: blocker}
		readFlushed = verbs.WC{ID: read, Status: verbs.StatusFlushed}
		sendFailed  = verbs.WC{ID: send, Status: verbs.StatusOther}
	)
	for name, c := range map[string]struct {
		late                    soft.LatePosts
		readFlags               verbs.SendFlags
		wcs                     []verbs.WC
		violations, outstanding int64
	}{
		"the Read is flushed later": {soft.LateLost, verbs.SendSignaled, []verbs.WC{blockerDone, sendFailed, readFlushed}, 0, 0},
		"so is an unsignalled one":  {soft.LateLost, 0, []verbs.WC{blockerDone, sendFailed, readFlushed}, 0, 0},
		"the Read keeps its buffer": {soft.LateLost, verbs.SendSignaled, []verbs.WC{blockerDone, sendFailed}, 0, 1},
		"not twice":                 {soft.LateLost, verbs.SendSignaled, []verbs.WC{blockerDone, sendFailed, sendFailed}, 1, 1},
		"not a success":             {soft.LateLost, verbs.SendSignaled, []verbs.WC{blockerDone, {ID: send}}, 1, 0},
		"not past a Send":           {soft.LateLost, verbs.SendSignaled, []verbs.WC{sendFailed}, 1, 0},
		"not on another device":     {soft.LateFlushed, verbs.SendSignaled, []verbs.WC{blockerDone, sendFailed}, 1, 0},
	} {
		t.Run(name, func(t *testing.T) {
			a := Audit(soft.NewMem(soft.Personality{LatePosts: c.late}))
			r := testRig(t, a)
			e, s := r.pair(endConfig{}, endConfig{})
			wr := e.rdmaWR(verbs.OpRead, e.buf(read), s.slab, 0)
			wr.ID, wr.Flags = read, c.readFlags
			e.post(e.sendWR(blocker), wr, e.sendWR(send)) // the first finds no receive, and holds up the rest
			cq := e.cq.CQ.(*auditCQ)
			for i := range c.wcs {
				c.wcs[i].QP = e.num
			}
			cq.CQ = &forged{CQ: cq.CQ, wcs: c.wcs}
			r.poll()
			require.Equal(t, c.violations, a.Stats().Violations, a.Err())
			require.Equal(t, c.outstanding, a.Stats().Outstanding)
		})
	}
}

func TestAuditCatchesReuseOfALostBufferBeforeTheClose(t *testing.T) {
	a := Audit(soft.NewMem(soft.Personality{LatePosts: soft.LateLost}))
	r := testRig(t, a)
	e := r.newEnd(r.resolve(), endConfig{})
	e.fail()
	e.postRecv(e.recvWR(0))
	next := r.newEnd(r.resolve(), endConfig{beside: e})
	next.postRecv(next.recvWR(0))
	require.ErrorContains(t, a.Err(), "was posted while the device owns its buffer")
}

func TestWrappersPassOnAttributesAndOptions(t *testing.T) {
	p := Audited(t, Inject(soft.NewMem(soft.Personality{LatePosts: soft.LateLost, PinnedQueues: true, OwnPort: true})))
	attr := testRig(t, p).resolve().Device().Attr()
	require.True(t, attr.NoLateFlush)
	require.True(t, attr.PinnedQueues)
	_, err := p.Listen("other", verbs.ListenOptions{BesideTCP: true})
	require.ErrorIs(t, err, verbs.ErrNeedsOwnPort)
}

func TestWrappersKeepOptionalInterfaces(t *testing.T) {
	traits := func(p verbs.Provider) [2]bool {
		r := testRig(t, p)
		defer r.close()
		e := r.newEnd(r.resolve(), endConfig{sendDepth: 1, recvDepth: 1})
		_, drainer := e.qp.(verbs.Drainer)
		_, windows := e.pd.(verbs.WindowAllocator)
		return [2]bool{drainer, windows}
	}
	for _, p := range soft.Personalities() {
		dev := soft.NewMem(p)
		require.Equal(t, traits(dev), traits(Audit(dev)), p.Name)
		require.Equal(t, traits(dev), traits(Inject(dev)), p.Name)
	}
}

// reconnect gives two ends new QPs on their old resources, and closes those with work unpolled.
func (r *rig) reconnect(c, s *end) {
	c, s = r.pair(endConfig{beside: c}, endConfig{beside: s})
	c.postRecv(c.recvWR(0))
	for _, e := range []*end{c, s} {
		e.fail()
		r.release(e.qp)
		r.release(e.ep)
	}
	r.poll()
	c.cq.got = nil
}

func TestWrappersStayFlat(t *testing.T) {
	r := testRig(t, Audited(t, Inject(soft.NewMem(soft.Personality{}))))
	c, s := r.pair(endConfig{}, endConfig{srqDepth: 4})
	heap := func(reconnects int) int64 {
		for range reconnects {
			r.reconnect(c, s)
		}
		var m runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&m)
		return int64(m.HeapObjects)
	}
	const n = 2000
	before := heap(100)
	require.Less(t, heap(n)-before, int64(n/4), "objects kept over %d reconnects", n)
}

func BenchmarkMessage(b *testing.B) {
	for _, name := range []string{"bare", "audited", "injected"} {
		b.Run(name, func(b *testing.B) {
			p := soft.NewMem(soft.Personality{})
			p = map[string]verbs.Provider{"bare": p, "audited": Audit(p), "injected": Inject(p)}[name]
			r := newRig(b, p, "bench", verbs.DeviceAttr{MaxQPWR: 64, MaxCQE: 1024})
			c, s := r.pair(endConfig{}, endConfig{})
			sends, recvs, wcs := []verbs.SendWR{c.sendWR(0)}, []verbs.RecvWR{s.recvWR(0)}, make([]verbs.WC, 4)
			b.ReportAllocs()
			for b.Loop() {
				_, _ = s.qp.PostRecv(recvs)
				_, _ = c.qp.PostSend(sends)
				sent, _ := c.cq.Poll(wcs)
				if received, _ := s.cq.Poll(wcs); sent+received != 2 {
					b.Fatal("the message did not arrive")
				}
			}
		})
	}
}
