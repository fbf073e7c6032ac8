package transport_test

import (
	"bytes"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs"
)

const (
	peerDepth = 64
	peerSize  = 16 << 10
)

var (
	goodHello = codec.Hello{Version: codec.Version, Service: codec.ServiceConn, RecvSize: peerSize, Credits: peerDepth}
	goodState = codec.StreamState{Window: 4 << 10, MaxMessage: 1000}
)

// A peer is one end of a link that speaks the protocol by hand, and so can get it wrong.
type peer struct {
	t     testing.TB
	ep    verbs.Endpoint
	cq    verbs.CQ
	qp    verbs.QP
	slab  *mem.Slab // peerDepth receives, and one send
	hello codec.Hello
	close func()

	down    atomic.Bool
	sending bool
	inbox   [][]byte
}

func newPeer(t testing.TB, ep verbs.Endpoint) *peer {
	p := &peer{t: t, ep: ep}
	pd, err := ep.Device().AllocPD()
	require.NoError(t, err)
	p.cq, err = ep.Device().CreateCQ(2 * peerDepth)
	require.NoError(t, err)
	source := mem.Source{PD: pd}
	p.slab, err = source.New((peerDepth+1)*peerSize, verbs.AccessLocalWrite)
	require.NoError(t, err)
	p.qp, err = ep.CreateQP(pd, verbs.QPConfig{
		CQ: p.cq, SendDepth: 1, RecvDepth: peerDepth, OnEvent: func(verbs.Event) { p.down.Store(true) },
	})
	require.NoError(t, err)
	p.close = sync.OnceFunc(func() {
		for _, closeIt := range []func() error{p.qp.Close, ep.Close, p.cq.Close, p.slab.Close, pd.Close} {
			assert.NoError(t, closeIt())
		}
	})
	t.Cleanup(p.close)
	for number := range uint64(peerDepth) {
		p.post(number)
	}
	return p
}

func (p *peer) buffer(number uint64) []byte { return p.slab.Bytes()[number*peerSize:][:peerSize] }

func (p *peer) post(number uint64) {
	if _, err := p.qp.PostRecv([]verbs.RecvWR{{ID: number, Buf: p.buffer(number), LKey: p.slab.LKey()}}); err != nil {
		p.down.Store(true)
	}
}

// poll handles all completions, and reports whether the link was down before that.
func (p *peer) poll() (down bool) {
	down = p.down.Load()
	var wcs [2 * peerDepth]verbs.WC
	n, err := p.cq.Poll(wcs[:])
	require.NoError(p.t, err)
	for _, wc := range wcs[:n] {
		switch {
		case wc.Status != verbs.StatusOK:
			p.down.Store(true)
		case wc.ID == peerDepth:
			p.sending = false
		default:
			p.inbox = append(p.inbox, bytes.Clone(p.buffer(wc.ID)[:wc.Len]))
			p.post(wc.ID)
		}
	}
	return down
}

// send sends msg, unless the link is down.
func (p *peer) send(msg []byte) {
	buf := p.buffer(peerDepth)
	_, err := p.qp.PostSend([]verbs.SendWR{{ID: peerDepth, Buf: buf[:copy(buf, msg)], LKey: p.slab.LKey(), Flags: verbs.SendSignaled}})
	p.sending = err == nil
	eventually(p.t, "the send completes", func() bool { return p.poll() || !p.sending })
}

// receive returns the next message, or nil if the link goes down first.
func (p *peer) receive() (msg []byte) {
	eventually(p.t, "a message arrives", func() bool { return p.poll() || len(p.inbox) > 0 })
	if len(p.inbox) > 0 {
		msg, p.inbox = p.inbox[0], p.inbox[1:]
	}
	return msg
}

// frame returns the next frame's header.
func (p *peer) frame() (f codec.Frame) {
	p.t.Helper()
	_, err := f.Parse(p.receive())
	require.NoError(p.t, err)
	return f
}

func (p *peer) awaitHangUp() {
	p.t.Helper()
	eventually(p.t, "the other side hangs up", p.poll)
}

// sayBye ends the dialer's Conn c, to which nothing was sent.
func (p *peer) sayBye(c *transport.Conn) {
	p.send(frame(codec.Frame{Flags: codec.FrameFIN | codec.FrameClosed | codec.FrameBye}, nil))
	expectEOF(p.t, c)
}

func frame(f codec.Frame, payload []byte) []byte {
	b := make([]byte, codec.FrameHeaderSize)
	f.Put(b)
	return append(b, payload...)
}

func bare(url string) string {
	_, addr, _ := strings.Cut(url, "://")
	return addr
}

// connect connects a peer to the rig's listener, with the given private data.
func (r *rig) connect(data []byte) (*peer, error) {
	ep, err := r.device.Resolve(limited(r.t), bare(r.ln.URL()), verbs.PathOptions{})
	require.NoError(r.t, err)
	p := newPeer(r.t, ep)
	params, err := ep.Connect(limited(r.t), verbs.ConnParams{Data: data, Retries: 7})
	if err == nil {
		p.hello, err = codec.ParseHello(params.Data)
	}
	return p, err
}

func (r *rig) connected() *peer {
	r.t.Helper()
	p, err := r.connect(goodHello.Append(nil))
	require.NoError(r.t, err)
	return p
}

func (p *peer) commit(c codec.Commit) codec.Confirm {
	p.t.Helper()
	p.send(c.Append(nil))
	confirm, err := codec.ParseConfirm(p.receive())
	require.NoError(p.t, err)
	return confirm
}

func firstCommit(id byte) codec.Commit {
	return codec.Commit{ID: [16]byte{id}, Generation: 1, State: goodState.Append(nil)}
}

// dialingPeer returns a peer that has dialed the rig's listener, and the Conn accepted for it.
func (r *rig) dialingPeer(id byte) (*peer, *transport.Conn) {
	r.t.Helper()
	p := r.connected()
	require.Equal(r.t, codec.Accepted, p.commit(firstCommit(id)).Verdict)
	return p, r.accept()
}

// listenByHand listens with nothing but the provider, at the address that the rig then dials.
func (r *rig) listenByHand() verbs.Listener {
	ln, err := r.device.Listen(bare(r.addr), verbs.ListenOptions{})
	require.NoError(r.t, err)
	r.t.Cleanup(func() { ln.Close() })
	r.url = r.device.Name() + "://" + ln.Addr().String()
	return ln
}

// answer accepts the next request with the given private data.
func (r *rig) answer(ln verbs.Listener, data []byte) *peer {
	ep, params, err := ln.Next()
	require.NoError(r.t, err)
	p := newPeer(r.t, ep)
	p.hello, err = codec.ParseHello(params.Data)
	require.NoError(r.t, err)
	require.NoError(r.t, ep.Accept(verbs.ConnParams{Data: data}))
	return p
}

// confirm answers the commit, and a probe ahead of it.
func (p *peer) confirm(verdict codec.Verdict, body []byte) codec.Commit {
	p.t.Helper()
	msg := p.receive()
	if codec.IsProbe(msg) {
		p.send(msg)
		msg = p.receive()
	}
	commit, err := codec.ParseCommit(msg)
	require.NoError(p.t, err)
	p.send(codec.Confirm{Verdict: verdict, Body: body}.Append(nil))
	return commit
}

// listeningPeer returns a peer that has accepted a dial, and the dialer's Conn.
func (r *rig) listeningPeer(ln verbs.Listener) (*peer, *transport.Conn) {
	var c *transport.Conn
	dialing := start(func() (err error) { c, err = r.tryDial(); return err })
	p := r.answer(ln, goodHello.Append(nil))
	p.confirm(codec.Accepted, goodState.Append(nil))
	require.NoError(r.t, dialing.wait(r.t))
	return p, c
}
