package verbstest

import (
	"bytes"
	"context"
	"errors"
	"net"
	"slices"
	"syscall"
	"time"

	"github.com/goxprt/xprt/verbs"
)

func checkDevice(r *rig) {
	if name := r.p.Name(); !slices.Contains([]string{"rdma", "tcp", "mem"}, name) {
		r.Errorf("the provider is named %q", name)
	}
	dev := r.resolve().Device()
	if r.resolve().Device() != dev {
		r.Error("two endpoints on one route have different Device values")
	}
	a := dev.Attr()
	if a.Name == "" || a.MaxReadDepth < 1 || r.depth < 4 {
		r.Fatalf("the suite needs a name, a Read, 4 work requests and 16 completions: %+v", a)
	}
	pd := r.allocPD(dev)
	if _, ok := pd.(verbs.WindowAllocator); a.Windows && !ok {
		r.Error("the device claims windows, but its PD is not a WindowAllocator")
	}
	if mr, err := pd.Register(nil, verbs.AccessLocalWrite); err == nil {
		r.own(rankRegion, mr)
		r.Error("an empty region was registered")
	}
	buf := r.register(pd, 4096, verbs.AccessLocalWrite).Bytes()
	if len(buf) != 4096 {
		r.Errorf("a region of 4096 bytes has %d", len(buf))
	}
	if mr, err := pd.Register(buf, verbs.AccessRemoteWrite); err == nil {
		r.Error("AccessRemoteWrite was granted without AccessLocalWrite")
		r.must(mr.Close(), "deregister")
	}
	if cq, err := dev.CreateCQ(a.MaxCQE + 1); err == nil {
		r.own(rankQueue, cq)
		r.Error("a CQ larger than MaxCQE was created")
	}
}

// padded checks private data, which may have gained zeros.
func (r *rig) padded(got, want []byte, what string) {
	r.Helper()
	r.same(bytes.TrimRight(got, "\x00"), want, what)
}

func private(n int, first byte) []byte {
	b := make([]byte, n)
	for i := range b {
		b[i] = first + byte(i) // never 0 within the limits
	}
	return b
}

func checkPrivateData(r *rig) {
	var kept, want [][]byte
	for _, n := range [][2]int{{verbs.MaxConnectData, verbs.MaxAcceptData}, {1, 1}, {0, 0}} {
		ask, answer := r.params(shape{}), r.params(shape{})
		ask.Data, answer.Data = private(n[0], byte(1+len(kept))), private(n[1], byte(9+len(kept)))
		connected := r.newEnd(r.resolve(), shape{}).dial(r.ctx, ask)
		ep, asked := r.next()
		r.newEnd(ep, shape{})
		r.must(ep.Accept(answer), "accept")
		answered, err := connected()
		r.must(err, "connect")
		kept, want = append(kept, asked.Data, answered.Data), append(want, ask.Data, answer.Data)
	}
	// Only now, to show that each receiver owns its copy.
	for i := range kept {
		r.padded(kept[i], want[i], "private data")
	}
}

// Data past the limit may be carried or refused, but never cut short.
func checkPrivateDataTooLong(r *rig) {
	const size = 257 // wraps to 1 in a length byte
	long := r.params(shape{})
	long.Data = bytes.Repeat([]byte{1}, size)
	r.sub("Accept", func(r *rig) {
		connected := r.newEnd(r.resolve(), shape{}).dial(r.ctx, r.params(shape{}))
		ep, _ := r.next()
		s := r.newEnd(ep, shape{})
		refused := ep.Accept(long) != nil
		if refused {
			r.release(s.qp)
			r.release(ep)
		}
		got, err := connected()
		if refused != (err != nil) {
			r.Fatalf("Accept refused: %v, but Connect returned %v", refused, err)
		}
		if !refused {
			r.padded(got.Data, long.Data, "accept data")
		}
	})
	r.sub("Connect", func(r *rig) {
		ln := r.listener()
		var got []byte
		served := r.start("Next to return", func() error {
			ep, p, err := ln.Next()
			if err != nil {
				return err
			}
			got = p.Data
			return ep.Close()
		})
		if _, err := r.newEnd(r.resolve(), shape{}).dial(r.ctx, long)(); err == nil {
			r.Fatal("connected, though nobody accepted")
		}
		r.release(ln)
		if served() == nil {
			r.padded(got, long.Data, "connect data")
		}
	})
}

func checkReadDepths(r *rig) {
	most := uint8(min(3, r.attr.MaxReadDepth))
	c := r.newEnd(r.resolve(), shape{})
	connected := c.dial(r.ctx, verbs.ConnParams{InitiatorDepth: most, ResponderDepth: 1, Retries: 7})
	ep, asked := r.next()
	if asked.InitiatorDepth != 1 || asked.ResponderDepth != most {
		r.Errorf("the request's depths are not in the listener's view: %+v", asked)
	}
	s := r.newEnd(ep, shape{})
	r.must(ep.Accept(verbs.ConnParams{InitiatorDepth: 1, ResponderDepth: min(2, most)}), "accept")
	got, err := connected()
	r.must(err, "connect")
	// An iWARP listener may serve all the Reads that were asked for, though it accepted with fewer.
	raised := r.iwarp() && got.InitiatorDepth == most
	if got.InitiatorDepth != min(2, most) && !raised || got.ResponderDepth != 1 {
		r.Errorf("the answer's depths are not in the dialer's view: %+v", got)
	}
	c.tell(s, 0)
	c.readAtOnce(s, int(got.InitiatorDepth))
	s.readAtOnce(c, int(asked.InitiatorDepth))
}

// readAtOnce posts n Reads of the peer together, which must succeed.
func (e *end) readAtOnce(peer *end, n int) {
	e.r.Helper()
	wrs := make([]verbs.SendWR, min(n, e.r.depth))
	for i := range wrs {
		wrs[i] = e.rdmaWR(verbs.OpRead, e.slot(i), peer.slab, 0)
		wrs[i].ID = uint64(i)
	}
	e.post(wrs...)
	for i := range wrs {
		e.expect(uint64(i), verbs.StatusOK)
	}
}

func checkAddresses(r *rig) {
	if ep := r.resolve(); ep.LocalAddr() == nil || ep.RemoteAddr() == nil {
		r.Error("an endpoint has a nil address before it connects")
	}
	c, s := r.pair(shape{}, shape{})
	bound := r.listener().Addr()
	if got := c.ep.RemoteAddr().String(); got != bound.String() {
		r.Errorf("dialed %v, but the remote address is %v", bound, got)
	}
	if s.ep.LocalAddr() == nil || s.ep.RemoteAddr() == nil {
		r.Fatal("an accepted endpoint has a nil address")
	}
	if r.p.Name() == "mem" {
		return
	}
	if a, ok := bound.(*net.TCPAddr); !ok || a.Port == 0 {
		r.Errorf("the listener's address is %#v, want a *net.TCPAddr with a port", bound)
	}
	if a, b := c.ep.LocalAddr(), s.ep.RemoteAddr(); a.String() != b.String() {
		r.Errorf("the dialer is at %v, but the listener sees %v", a, b)
	}
	if ln, err := r.p.Listen("not an address", verbs.ListenOptions{}); err == nil {
		r.own(rankListener, ln)
		r.Error("listened on a malformed address")
	}
	if ep, err := r.p.Resolve(r.ctx, "not an address", verbs.PathOptions{}); err == nil {
		r.own(rankEndpoint, ep)
		r.Error("resolved a malformed address")
	}
}

func (r *rig) rejected(err error, data []byte) {
	r.Helper()
	rej, ok := errors.AsType[*verbs.RejectError](err)
	if !ok {
		r.Fatalf("Connect returned %v, want a *RejectError", err)
	}
	r.padded(rej.Data, data, "reject data")
}

func checkReject(r *rig) {
	for _, n := range []int{0, 1, verbs.MaxRejectData} {
		c := r.newEnd(r.resolve(), shape{})
		c.postRecv(c.recvWR(0))
		connected := c.dial(r.ctx, r.params(shape{}))
		ep, _ := r.next()
		r.must(ep.Reject(private(n, 1)), "reject")
		r.release(ep)
		_, err := connected()
		r.rejected(err, private(n, 1))
		c.fail()
		c.expect(recvBit, verbs.StatusFlushed)
	}
	r.pair(shape{}, shape{})
}

// On iWARP a rejection flushes the receives first, and its data must still come.
func checkRejectWithReceives(r *rig) {
	for i := range 8 {
		c := r.newEnd(r.resolve(), shape{})
		c.postRecv(c.allRecvs()[:r.depth]...)
		r.must(c.cq.Arm(), "arm")
		connected := c.dial(r.ctx, r.params(shape{}))
		ep, _ := r.next()
		data := private(16, byte(1+i))
		r.must(ep.Reject(data), "reject")
		r.release(ep)
		_, err := connected()
		r.rejected(err, data)
		c.fail()
		for j := range r.depth {
			c.expect(recvBit|uint64(j), verbs.StatusFlushed)
		}
		r.close()
	}
}

func checkCloseRejects(r *rig) {
	connected := r.newEnd(r.resolve(), shape{}).dial(r.ctx, r.params(shape{}))
	ep, _ := r.next()
	r.release(ep)
	_, err := connected()
	r.rejected(err, nil)
}

func checkRefused(r *rig) {
	addr := r.listener().Addr().String()
	r.release(r.ln)
	ep, err := r.p.Resolve(r.ctx, addr, verbs.PathOptions{})
	if err == nil {
		r.own(rankEndpoint, ep)
		_, err = r.newEnd(ep, shape{}).dial(r.ctx, r.params(shape{}))()
	}
	r.is(err, syscall.ECONNREFUSED, "connect to nobody")
}

func checkAddressInUse(r *rig) {
	addr := r.listener().Addr().String()
	ln, err := r.p.Listen(addr, verbs.ListenOptions{})
	if err == nil {
		r.own(rankListener, ln)
	}
	r.is(err, syscall.EADDRINUSE, "listen twice")

	r.release(r.ln)
	r.ln, r.listen = nil, addr
	r.pair(shape{}, shape{})
}

func checkCancelConnect(r *rig) {
	r.sub("Cancel", func(r *rig) {
		ctx, cancel := context.WithCancel(r.ctx)
		defer cancel()
		c := r.newEnd(r.resolve(), shape{})
		connected := c.dial(ctx, r.params(shape{}))
		ep, _ := r.next()
		s := r.newEnd(ep, shape{})
		cancel()
		_, err := connected()
		r.is(err, context.Canceled, "connect")
		r.release(c.qp)
		r.release(c.ep)
		if ep.Accept(r.params(shape{})) == nil {
			r.until("EventDisconnected for a connection that was never established", func() bool {
				return s.saw(verbs.EventDisconnected)
			})
		}
	})
	r.sub("Deadline", func(r *rig) {
		c := r.newEnd(r.resolve(), shape{})
		ctx, cancel := context.WithTimeout(r.ctx, 20*time.Millisecond)
		defer cancel()
		_, err := c.dial(ctx, r.params(shape{}))()
		r.is(err, context.DeadlineExceeded, "connect")
	})
}

func checkListenerClose(r *rig) {
	r.sub("EndsNext", func(r *rig) {
		c, s := r.pair(shape{}, shape{})
		ln := r.ln
		ended := r.start("Next to end", func() error {
			_, _, err := ln.Next()
			return err
		})
		r.linger()
		r.release(ln)
		r.is(ended(), verbs.ErrClosed, "Next")
		s.tell(c, 0) // endpoints live on
	})
	r.sub("RejectsWaiting", func(r *rig) {
		connected := r.newEnd(r.resolve(), shape{}).dial(r.ctx, r.params(shape{}))
		r.linger()
		r.release(r.ln)
		// The request may not have arrived yet, so which error it is stays open.
		if _, err := connected(); err == nil {
			r.Fatal("connected to a closed listener")
		}
	})
}

func checkDisconnect(r *rig) {
	ways := map[string]func(*end){
		"Disconnect": func(e *end) {
			e.r.must(e.ep.Disconnect(), "disconnect")
			e.r.must(e.ep.Disconnect(), "disconnect again")
		},
		"AfterError": func(e *end) {
			e.fail()
			e.r.must(e.ep.Disconnect(), "disconnect")
		},
		"Close": func(e *end) {
			e.r.release(e.qp)
			e.r.release(e.ep)
		},
	}
	for name, leave := range ways {
		for _, side := range []string{"Client", "Server"} {
			r.sub(side+name, func(r *rig) {
				a, b := r.pair(shape{}, shape{})
				if side == "Server" {
					a, b = b, a
				}
				b.postRecv(b.recvWR(0))
				leave(a)
				r.until("EventDisconnected", func() bool { return b.saw(verbs.EventDisconnected) })
				r.must(b.ep.Disconnect(), "disconnect in answer")
				b.fail()
				b.expect(recvBit, verbs.StatusFlushed)
			})
		}
	}
	r.sub("Unconnected", func(r *rig) {
		r.must(r.resolve().Disconnect(), "disconnect without a QP")
		r.must(r.newEnd(r.resolve(), shape{}).ep.Disconnect(), "disconnect before connecting")
	})
}
