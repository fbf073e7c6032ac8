package verbstest

import (
	"bytes"
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"strconv"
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
		ask, answer := r.params(endConfig{}), r.params(endConfig{})
		ask.Data, answer.Data = private(n[0], byte(1+len(kept))), private(n[1], byte(9+len(kept)))
		connected := r.newEnd(r.resolve(), endConfig{}).dial(r.ctx, ask)
		ep, asked := r.next()
		r.newEnd(ep, endConfig{})
		r.must(ep.Accept(answer), "accept")
		answered, err := connected()
		r.must(err, "connect")
		kept, want = append(kept, asked.Data, answered.Data), append(want, ask.Data, answer.Data)
	}
	// The data is checked only now, to show that each receiver owns its copy.
	for i := range kept {
		r.padded(kept[i], want[i], "private data")
	}
}

// Data past the limit may be carried or refused, but never cut short.
func checkPrivateDataTooLong(r *rig) {
	const size = 257 // wraps to 1 in a length byte
	long := r.params(endConfig{})
	long.Data = bytes.Repeat([]byte{1}, size)
	r.sub("Accept", func(r *rig) {
		connected := r.newEnd(r.resolve(), endConfig{}).dial(r.ctx, r.params(endConfig{}))
		ep, _ := r.next()
		s := r.newEnd(ep, endConfig{})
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
		if _, err := r.newEnd(r.resolve(), endConfig{}).dial(r.ctx, long)(); err == nil {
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
	c := r.newEnd(r.resolve(), endConfig{})
	connected := c.dial(r.ctx, verbs.ConnParams{InitiatorDepth: most, ResponderDepth: 1, Retries: 7})
	ep, asked := r.next()
	if asked.InitiatorDepth != 1 || asked.ResponderDepth != most {
		r.Errorf("the request's depths are not in the listener's view: %+v", asked)
	}
	s := r.newEnd(ep, endConfig{})
	r.must(ep.Accept(verbs.ConnParams{InitiatorDepth: 1, ResponderDepth: min(2, most)}), "accept")
	got, err := connected()
	r.must(err, "connect")
	// An iWARP listener may serve all the Reads that were asked for, though it accepted with fewer.
	raised := r.iwarp() && got.InitiatorDepth == most
	if got.InitiatorDepth != min(2, most) && !raised || got.ResponderDepth != 1 {
		r.Errorf("the answer's depths are not in the dialer's view: %+v", got)
	}
	c.sendTo(s, 0)
	c.readAtOnce(s, int(got.InitiatorDepth))
	s.readAtOnce(c, int(asked.InitiatorDepth))
}

// readAtOnce posts n Reads of the peer together, which must succeed.
func (e *end) readAtOnce(peer *end, n int) {
	e.r.Helper()
	wrs := make([]verbs.SendWR, min(n, e.r.depth))
	for i := range wrs {
		wrs[i] = e.rdmaWR(verbs.OpRead, e.buf(i), peer.slab, 0)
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
	c, s := r.pair(endConfig{}, endConfig{})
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
		c := r.newEnd(r.resolve(), endConfig{})
		c.postRecv(c.recvWR(0))
		connected := c.dial(r.ctx, r.params(endConfig{}))
		ep, _ := r.next()
		r.must(ep.Reject(private(n, 1)), "reject")
		r.release(ep)
		_, err := connected()
		r.rejected(err, private(n, 1))
		c.fail()
		c.expect(recvBit, verbs.StatusFlushed)
	}
	r.pair(endConfig{}, endConfig{})
}

// On iWARP a rejection flushes the receives first, and its data must still come.
func checkRejectWithReceives(r *rig) {
	for i := range 8 {
		c := r.newEnd(r.resolve(), endConfig{})
		c.postRecv(c.allRecvs()[:r.depth]...)
		r.must(c.cq.Arm(), "arm")
		connected := c.dial(r.ctx, r.params(endConfig{}))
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
	connected := r.newEnd(r.resolve(), endConfig{}).dial(r.ctx, r.params(endConfig{}))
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
		_, err = r.newEnd(ep, endConfig{}).dial(r.ctx, r.params(endConfig{}))()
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
	r.pair(endConfig{}, endConfig{})
}

func checkCancelConnect(r *rig) {
	r.sub("Cancel", func(r *rig) {
		ctx, cancel := context.WithCancel(r.ctx)
		defer cancel()
		c := r.newEnd(r.resolve(), endConfig{})
		connected := c.dial(ctx, r.params(endConfig{}))
		ep, _ := r.next()
		s := r.newEnd(ep, endConfig{})
		cancel()
		_, err := connected()
		r.is(err, context.Canceled, "connect")
		r.release(c.qp)
		r.release(c.ep)
		if ep.Accept(r.params(endConfig{})) == nil {
			r.until("EventDisconnected for a connection that was never established", func() bool {
				return s.saw(verbs.EventDisconnected)
			})
		}
	})
	r.sub("Deadline", func(r *rig) {
		c := r.newEnd(r.resolve(), endConfig{})
		ctx, cancel := context.WithTimeout(r.ctx, 20*time.Millisecond)
		defer cancel()
		_, err := c.dial(ctx, r.params(endConfig{}))()
		r.is(err, context.DeadlineExceeded, "connect")
	})
}

func checkListenerClose(r *rig) {
	r.sub("EndsNext", func(r *rig) {
		c, s := r.pair(endConfig{}, endConfig{})
		ln := r.ln
		ended := r.start("Next to end", func() error {
			_, _, err := ln.Next()
			return err
		})
		r.pause()
		r.release(ln)
		r.is(ended(), verbs.ErrClosed, "Next")
		s.sendTo(c, 0) // endpoints live on
	})
	r.sub("RejectsWaiting", func(r *rig) {
		connected := r.newEnd(r.resolve(), endConfig{}).dial(r.ctx, r.params(endConfig{}))
		r.pause()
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
				a, b := r.pair(endConfig{}, endConfig{})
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
		r.must(r.newEnd(r.resolve(), endConfig{}).ep.Disconnect(), "disconnect before connecting")
	})
}

// bound returns the address of the rig's listener, on a provider whose addresses are not names.
func (r *rig) bound() netip.AddrPort {
	r.Helper()
	at, err := netip.ParseAddrPort(r.listener().Addr().String())
	r.must(err, "parse the listener's address")
	return at
}

// addrOfFamily returns ip if it is of the family asked for, or else such an address of its interface.
func addrOfFamily(ip netip.Addr, v6 bool) netip.Addr {
	if ip.Is6() == v6 {
		return ip
	}
	interfaces, _ := net.Interfaces() // without them no address is found
	for _, ifi := range interfaces {
		addrs, _ := ifi.Addrs()
		own, other := false, netip.Addr{}
		for _, a := range addrs {
			prefix, err := netip.ParsePrefix(a.String())
			switch each := prefix.Addr(); {
			case err != nil:
			case each == ip:
				own = true
			case each.Is6() == v6 && !each.IsLinkLocalUnicast() && !other.IsValid():
				other = each
			}
		}
		if own {
			return other
		}
	}
	return netip.Addr{}
}

func checkWildcard(r *rig) {
	for name, v6 := range map[string]bool{"IPv4": false, "IPv6": true} {
		r.sub(name, func(r *rig) {
			ip := addrOfFamily(r.bound().Addr(), v6)
			if !ip.IsValid() {
				r.lacks("an " + name + " address")
			}
			r.release(r.ln)
			r.ln, r.listen = nil, ":0"
			r.target = netip.AddrPortFrom(ip, r.bound().Port()).String()
			c, s := r.pair(endConfig{}, endConfig{})
			s.sendTo(c, 0)
			if got := s.ep.LocalAddr().String(); got != r.target {
				r.Errorf("dialed %s, but the accepted endpoint is at %s", r.target, got)
			}
		})
	}
}

// Beside a TCP listener, a provider either works or asks for a port of its own.
func checkBesideTCP(r *rig) {
	for _, name := range []string{"Address", "Wildcard"} {
		r.sub(name, func(r *rig) {
			ip := r.bound().Addr()
			r.release(r.ln)
			host := ip.String()
			if name == "Wildcard" {
				host = ""
			}
			tcp, err := new(net.ListenConfig).Listen(r.ctx, "tcp", net.JoinHostPort(host, "0"))
			if err != nil {
				r.lacks("an address that TCP can use: " + err.Error())
			}
			r.own(rankListener, tcp)
			port := tcp.Addr().(*net.TCPAddr).Port
			r.listen = net.JoinHostPort(host, strconv.Itoa(port))
			r.target = netip.AddrPortFrom(ip, uint16(port)).String()

			r.ln, err = r.p.Listen(r.listen, verbs.ListenOptions{BesideTCP: true})
			if errors.Is(err, verbs.ErrNeedsOwnPort) {
				r.release(tcp)
				r.ln = nil // the refusal took nothing, so the pair can listen there
			} else {
				r.must(err, "listen beside TCP")
				r.own(rankListener, r.ln)
			}
			r.pair(endConfig{}, endConfig{})
		})
	}
}
