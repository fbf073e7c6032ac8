package rpc

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/verbs"
)

const (
	rawDepth  = 8
	rawSize   = 4096
	rawMemory = 256 << 10
	rawSendID = 1 << 32
)

// A raw is a peer written on bare verbs, which does just what its test says. It is not xprt unless
// the test speaks xprt's handshake through it.
type raw struct {
	t     testing.TB
	ep    verbs.Endpoint
	qp    verbs.QP
	cq    verbs.CQ
	slab  *mem.Slab
	mem   []byte // open to the other side
	inbox [][]byte
	sends []verbs.Status
	down  chan struct{}
}

func (r *rig) newRaw(ep verbs.Endpoint) *raw {
	t, w := r.t, &raw{t: r.t, ep: ep, down: make(chan struct{}, 1)}
	pd, err := ep.Device().AllocPD()
	require.NoError(t, err)
	w.cq, err = ep.Device().CreateCQ(4 * rawDepth)
	require.NoError(t, err)
	w.slab, err = mem.Source{PD: pd}.New((rawDepth+1)*rawSize+rawMemory, verbs.AccessLocalWrite|verbs.AccessRemoteRead|verbs.AccessRemoteWrite)
	require.NoError(t, err)
	w.mem = w.slab.Bytes()[(rawDepth+1)*rawSize:]
	w.qp, err = ep.CreateQP(pd, verbs.QPConfig{CQ: w.cq, SendDepth: 4, RecvDepth: rawDepth, OnEvent: func(verbs.Event) {
		select {
		case w.down <- struct{}{}:
		default:
		}
	}})
	require.NoError(t, err)
	for i := range rawDepth {
		w.postRecv(uint64(i))
	}
	t.Cleanup(func() {
		w.hangUp()
		for _, c := range []interface{ Close() error }{w.qp, w.ep, w.cq, w.slab, pd} {
			require.NoError(t, link.CloseHard(c))
		}
	})
	return w
}

func (w *raw) hangUp() {
	_ = w.qp.SetError()
	_ = w.ep.Disconnect()
}

func rawParams(data []byte) verbs.ConnParams {
	return verbs.ConnParams{Data: data, Retries: 6, RNRRetries: 6}
}

func linuxData() []byte {
	b := codec.InlineSizes{Send: rawSize, Recv: rawSize}.Encode()
	return b[:]
}

// hostPort returns the rig's address as a provider takes it.
func (r *rig) hostPort() string { return r.addr[len(r.auditor.Name()+"://"):] }

// rawClient connects to the rig's server with the private data given.
func (r *rig) rawClient(data []byte) *raw {
	ep, err := r.auditor.Resolve(r.ctx(), r.hostPort(), verbs.PathOptions{})
	require.NoError(r.t, err)
	w, p := r.newRaw(ep), rawParams(data)
	p.ResponderDepth = 1
	_, err = ep.Connect(r.ctx(), p)
	require.NoError(r.t, err)
	return w
}

// rawServer listens at the rig's address, dials it, and returns the client with a function that
// accepts its links. The first is accepted already.
func (r *rig) rawServer(cfg Config) (*Client, *raw, func() *raw) {
	ln, err := r.auditor.Listen(r.hostPort(), verbs.ListenOptions{})
	require.NoError(r.t, err)
	r.t.Cleanup(func() { require.NoError(r.t, ln.Close()) })
	r.addr = r.auditor.Name() + "://" + ln.Addr().String()
	accept := func() *raw {
		ep, _, err := ln.Next()
		require.NoError(r.t, err)
		w, p := r.newRaw(ep), rawParams(linuxData())
		p.InitiatorDepth = 1
		require.NoError(r.t, ep.Accept(p))
		return w
	}
	var c *Client
	ctx := r.ctx()
	dialed := async(func() (err error) {
		c, err = Dial(ctx, r.addr, r.config(cfg))
		return err
	})
	w := accept()
	eventually(r.t, "the client stays or hangs up", func() bool { return len(dialed)+len(w.down) > 0 })
	if len(dialed) == 0 { // without windows it comes back, in a protection domain of its own
		w = accept()
	}
	require.NoError(r.t, await(r.t, dialed))
	r.t.Cleanup(func() { _ = c.Close() })
	return c, w, accept
}

func (w *raw) postRecv(i uint64) {
	_, err := w.qp.PostRecv([]verbs.RecvWR{{ID: i, Buf: w.slab.Bytes()[i*rawSize:][:rawSize], LKey: w.slab.LKey()}})
	require.NoError(w.t, err)
}

func (w *raw) poll() {
	var wcs [rawDepth]verbs.WC
	n, err := w.cq.Poll(wcs[:])
	require.NoError(w.t, err)
	for _, wc := range wcs[:n] {
		if wc.ID == rawSendID {
			w.sends = append(w.sends, wc.Status)
		} else if wc.Status == verbs.StatusOK {
			w.inbox = append(w.inbox, slices.Clone(w.slab.Bytes()[wc.ID*rawSize:][:wc.Len]))
			w.postRecv(wc.ID)
		}
	}
}

// do posts one work request and waits for its completion. iWARP fails a queue pair as soon as its peer
// hangs up, and never completes what is posted after that, so there the link's end stands for a flush.
func (w *raw) do(wr verbs.SendWR) verbs.Status {
	w.t.Helper()
	wr.ID, wr.LKey, wr.Flags, w.sends = rawSendID, w.slab.LKey(), verbs.SendSignaled, nil
	_, err := w.qp.PostSend([]verbs.SendWR{wr})
	require.NoError(w.t, err)
	eventually(w.t, "a completion", func() bool {
		lost := len(w.down) > 0 && w.ep.Device().Attr().NoLateFlush
		w.poll()
		return len(w.sends) > 0 || lost
	})
	if len(w.sends) == 0 {
		return verbs.StatusFlushed
	}
	return w.sends[0]
}

func (w *raw) sendBytes(msg []byte) {
	w.t.Helper()
	w.do(verbs.SendWR{Op: verbs.OpSend, Buf: append(w.slab.Bytes()[rawDepth*rawSize:][:0], msg...)})
}

func (w *raw) send(h codec.RDMAHeader, body ...[]byte) {
	w.t.Helper()
	h.Version = codec.RDMAVersion
	w.sendBytes(append(h.Append(nil), slices.Concat(body...)...))
}

func (w *raw) write(s codec.Segment, data []byte) {
	w.do(verbs.SendWR{Op: verbs.OpWrite, Buf: append(w.mem[:0], data...), RKey: s.Handle, RemoteAddr: s.Offset})
}

func (w *raw) read(s codec.Segment) ([]byte, verbs.Status) {
	buf := w.mem[:s.Length]
	clear(buf)
	return buf, w.do(verbs.SendWR{Op: verbs.OpRead, Buf: buf, RKey: s.Handle, RemoteAddr: s.Offset})
}

func (w *raw) recvBytes() []byte {
	w.t.Helper()
	eventually(w.t, "a message", func() bool { w.poll(); return len(w.inbox) > 0 })
	msg := w.inbox[0]
	w.inbox = w.inbox[1:]
	return msg
}

func (w *raw) recv() (h codec.RDMAHeader, body []byte) {
	w.t.Helper()
	body, err := h.Parse(w.recvBytes())
	require.NoError(w.t, err)
	return h, body
}

// requireSilence can pass wrongly on a slow machine, but never fail wrongly.
func (w *raw) requireSilence() {
	w.t.Helper()
	time.Sleep(20 * time.Millisecond)
	w.poll()
	require.Empty(w.t, w.inbox)
}

// awaitDown waits until the connection has failed or the other side has ended it.
func (w *raw) awaitDown() {
	w.t.Helper()
	eventually(w.t, "the link's end", func() bool { w.poll(); return len(w.down) > 0 })
}

// segment names part of the raw peer's memory.
func (w *raw) segment(at, n int) codec.Segment {
	return codec.Segment{Handle: w.slab.RKey(), Length: uint32(n), Offset: w.slab.Addr() + uint64((rawDepth+1)*rawSize+at)}
}

// greet answers the NULL call that opens a link.
func (w *raw) greet(credits uint32) {
	w.t.Helper()
	h, body := w.recv()
	require.Equal(w.t, callBytes(h.XID, Proc{testProgram, 1, 0}), body)
	w.send(codec.RDMAHeader{XID: h.XID, Credits: credits}, replyBytes(h.XID))
}

func callBytes(xid uint32, proc Proc) []byte {
	return words(xid, 0, 2, proc.Program, proc.Version, proc.Procedure, 0, 0, 0, 0)
}

func replyBytes(xid uint32) []byte { return words(xid, 1, 0, 0, 0, 0) }
