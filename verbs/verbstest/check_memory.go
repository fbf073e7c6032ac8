package verbstest

import (
	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/verbs"
)

const page = 4096

// registerMiddle registers the middle page of three, so that an access out of bounds shows in the
// other two.
func (r *rig) registerMiddle(pd verbs.PD, access verbs.Access) (mr verbs.MR, whole []byte) {
	r.Helper()
	whole, err := mem.Map(3 * page)
	r.must(err, "map")
	r.own(rankPD, &mapping{whole})
	mr, err = pd.Register(whole[page:2*page], access)
	r.must(err, "register")
	r.own(rankRegion, mr)
	return mr, whole
}

type mapping struct{ buf []byte }

func (m *mapping) Close() error { return mem.Unmap(m.buf) }

func (r *rig) untouched(b []byte) {
	r.Helper()
	r.same(b, make([]byte, len(b)), "protected memory")
}

func checkLocalProtection(r *rig) {
	fails := func(c *end, wr verbs.SendWR) {
		c.r.Helper()
		wr.Flags = 0 // a failure completes all the same
		c.post(wr)
		// Soft-RoCE says flushed, or on Linux 6.1 calls a foreign key a malformed request.
		c.expect(wr.ID, verbs.StatusLocalProtection, verbs.StatusFlushed, verbs.StatusOther)
	}
	r.sub("OtherPD", func(r *rig) {
		c, s := r.pair(endConfig{}, endConfig{})
		mr, _ := r.registerMiddle(r.allocPD(c.ep.Device()), 0)
		s.postRecv(s.recvWR(0))
		fails(c, verbs.SendWR{Buf: mr.Bytes()[:8], LKey: mr.LKey()})
	})
	r.sub("PastEnd", func(r *rig) {
		c, s := r.pair(endConfig{}, endConfig{})
		mr, whole := r.registerMiddle(c.pd, 0)
		s.postRecv(s.recvWR(0))
		fails(c, verbs.SendWR{Buf: whole[2*page-7:][:8], LKey: mr.LKey()})
	})
	r.sub("ReadIntoReadOnly", func(r *rig) {
		c, s := r.pair(endConfig{}, endConfig{})
		mr, whole := r.registerMiddle(c.pd, 0)
		fill(s.buf(0), 1)
		wr := c.rdmaWR(verbs.OpRead, mr.Bytes()[:8], s.slab, 0)
		wr.LKey = mr.LKey()
		fails(c, wr)
		r.untouched(whole)
	})
	r.sub("ReceiveIntoReadOnly", func(r *rig) {
		c, s := r.pair(endConfig{}, endConfig{})
		mr, whole := r.registerMiddle(s.pd, 0)
		s.postRecv(verbs.RecvWR{ID: recvBit, Buf: mr.Bytes(), LKey: mr.LKey()})
		c.post(c.sendWR(0))
		// Soft-RoCE calls this a malformed request.
		s.expect(recvBit, verbs.StatusLocalProtection, verbs.StatusOther)
		r.untouched(whole)
	})
}

// denied checks that the peer refuses c's access to 8 bytes, and that nothing passes either way.
func (e *end) denied(peer *end, op verbs.Opcode, addr uint64, rkey uint32, target []byte) {
	e.r.Helper()
	wr := verbs.SendWR{Op: op, Buf: e.buf(0)[:8], LKey: e.slab.LKey(), RemoteAddr: addr, RKey: rkey, Flags: verbs.SendSignaled}
	clear(wr.Buf)
	clear(target)
	from, to := wr.Buf, target
	if op == verbs.OpRead {
		from, to = to, from
	}
	fill(from, 1)
	e.expectRefused(peer, wr, verbs.StatusRemoteAccess)
	e.r.untouched(to)
}

var remoteOps = []struct {
	name  string
	op    verbs.Opcode
	right verbs.Access
}{{"Read", verbs.OpRead, verbs.AccessRemoteRead}, {"Write", verbs.OpWrite, verbs.AccessRemoteWrite}}

func checkRemoteProtection(r *rig) {
	for _, o := range remoteOps {
		for _, name := range []string{"WrongKey", "BeforeStart", "PastEnd", "NoRight", "OtherPD", "Deregistered"} {
			r.sub(o.name+name, func(r *rig) {
				c, s := r.pair(endConfig{}, endConfig{})
				pd, access := s.pd, allAccess
				switch name {
				case "NoRight":
					access &^= o.right
				case "OtherPD":
					pd = r.allocPD(s.ep.Device())
				}
				mr, whole := r.registerMiddle(pd, access)
				addr, rkey := mr.Addr(), mr.RKey()
				switch name {
				case "WrongKey":
					rkey ^= 0x55
				case "BeforeStart":
					addr--
				case "PastEnd":
					addr += page - 7
				case "Deregistered":
					r.release(mr)
				}
				c.denied(s, o.op, addr, rkey, whole)
			})
		}
	}
}

// A testWindow is a window on the last 64 bytes of a region that has no remote access of its own. It
// ends where the region does, because Soft-RoCE checks the region's bounds and not the window's.
type testWindow struct {
	e     *end
	w     verbs.Window
	mr    verbs.MR
	whole []byte
	addr  uint64
	key   uint32
}

func (e *end) newWindow() *testWindow {
	e.r.Helper()
	w, err := e.pd.(verbs.WindowAllocator).AllocWindow()
	e.r.must(err, "allocate a window")
	e.r.own(rankWindow, w)
	mr, whole := e.r.registerMiddle(e.pd, verbs.AccessLocalWrite|verbs.AccessBind)
	return &testWindow{e: e, w: w, mr: mr, whole: whole, addr: mr.Addr() + page - 64, key: w.RKey()}
}

func (p *testWindow) bind(access verbs.Access) {
	p.e.r.Helper()
	p.key = p.key&^0xff | (p.key+1)&0xff
	p.e.do(verbs.SendWR{
		Op: verbs.OpBind, Buf: p.mr.Bytes()[page-64:], LKey: p.mr.LKey(), RKey: p.key, Flags: verbs.SendSignaled,
		Bind: &verbs.Bind{Window: p.w, Region: p.mr, Access: access},
	})
}

func (p *testWindow) invalidate() {
	p.e.r.Helper()
	p.e.do(verbs.SendWR{Op: verbs.OpInvalidate, RKey: p.key, Flags: verbs.SendSignaled})
}

const remoteAccess = verbs.AccessRemoteRead | verbs.AccessRemoteWrite

func checkWindow(r *rig) {
	c, s := r.pair(endConfig{}, endConfig{})
	p := s.newWindow()
	for i := range 3 {
		p.bind(remoteAccess)
		wr := verbs.SendWR{
			Op: verbs.OpWrite, Buf: fill(c.buf(0)[:64], i), LKey: c.slab.LKey(),
			RemoteAddr: p.addr, RKey: p.key, Flags: verbs.SendSignaled,
		}
		c.do(wr)
		wr.Op, wr.Buf = verbs.OpRead, c.buf(1)[:64]
		c.do(wr)
		r.same(wr.Buf, c.buf(0)[:64], "read through the window")
		p.invalidate()
		r.same(p.whole[2*page-65:2*page+1], guarded(wr.Buf), "written through the window")
	}
	p.bind(remoteAccess)
	if p.mr.Close() == nil {
		r.Fatal("a region was closed with a window bound to it")
	}
	r.release(p.w)
	r.release(p.mr)
}

func checkWindowLimits(r *rig) {
	for _, o := range remoteOps {
		for _, name := range []string{"Invalidated", "OldKey", "Closed", "PastEnd", "NoRight", "OtherQP"} {
			r.sub(o.name+name, func(r *rig) {
				c, s := r.pair(endConfig{}, endConfig{})
				p := s.newWindow()
				if name == "NoRight" {
					p.bind(remoteAccess &^ o.right)
				} else {
					p.bind(remoteAccess)
				}
				addr, key := p.addr, p.key
				switch name {
				case "Invalidated":
					p.invalidate()
				case "OldKey":
					p.invalidate()
					p.bind(remoteAccess)
				case "Closed":
					r.release(p.w)
				case "PastEnd":
					addr += 64 - 7
				case "OtherQP":
					c, s = r.pair(endConfig{}, endConfig{beside: s})
				}
				c.denied(s, o.op, addr, key, p.whole)
			})
		}
	}
}
