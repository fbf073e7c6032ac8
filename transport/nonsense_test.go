package transport_test

import (
	"bytes"
	"io"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs"
)

// badFrames follow an exchange in which the Conn sent 10 bytes and the peer none. Of the peer's
// bytes, only a first "ok" may be delivered.
var badFrames = []struct {
	name, cause string
	frames      [][]byte
}{
	{"short", "shorter than its header", [][]byte{make([]byte, codec.FrameHeaderSize-1)}},
	{"foreign", "credits", [][]byte{[]byte("GET / HTTP/1.1\r\nHost: example.com\r\n\r\n")}},
	{"ack of unsent", "only 10 was sent", [][]byte{frame(codec.Frame{Ack: 11}, nil)}},
	{"ack withdrawn", "acknowledged 4 after 5", [][]byte{frame(codec.Frame{Ack: 5}, nil), frame(codec.Frame{Ack: 4}, nil)}},
	{"room beyond the window", "more than a window", [][]byte{frame(codec.Frame{Ack: 5, Limit: 6 + 4<<10}, nil)}},
	{"huge grant", "credits are more than", [][]byte{frame(codec.Frame{Grant: 65535}, nil)}},
	{"gap", "does not follow", [][]byte{frame(codec.Frame{Seq: 1}, []byte("no"))}},
	{"wrapping", "does not follow", [][]byte{frame(codec.Frame{Seq: 1<<64 - 1}, []byte("no"))}},
	{"repeat", "does not follow", [][]byte{frame(codec.Frame{}, []byte("ok")), frame(codec.Frame{}, []byte("no"))}},
	{"early FIN", "does not follow", [][]byte{frame(codec.Frame{Seq: 5, Flags: codec.FrameFIN}, nil)}},
	{"after FIN", "does not follow", [][]byte{frame(codec.Frame{Flags: codec.FrameFIN}, nil), frame(codec.Frame{Seq: 1}, []byte("no"))}},
	{"past the window", "overruns the window", [][]byte{frame(codec.Frame{}, make([]byte, goodState.Window+1))}},
	{"mode switch", "switches between", [][]byte{frame(codec.Frame{}, []byte("ok")), frame(codec.Frame{Seq: 2, Flags: codec.FrameMessages}, []byte("no"))}},
}

// feedBadFrames sends each kind of nonsense to a Conn of h from open, and checks that its link ends.
func feedBadFrames(t *testing.T, h *host, open func(n int) (*peer, *transport.Conn)) {
	for n, bad := range badFrames {
		p, c := open(n)
		write(t, c, []byte("0123456789"))
		p.frame()
		for _, msg := range bad.frames {
			p.send(msg)
		}
		p.awaitHangUp()
		p.close()
		ofConn := func(change transport.Change) bool { return change.ID == c.Stats().ID }
		eventually(t, "the Conn ends", func() bool { return slices.ContainsFunc(h.seen(transport.Closed), ofConn) })
		lost := h.seen(transport.LinkLost)
		cause := lost[slices.IndexFunc(lost, ofConn)].Cause
		assert.ErrorIs(t, cause, codec.ErrMalformed, bad.name)
		assert.ErrorContains(t, cause, bad.cause, bad.name)
		got, _ := io.ReadAll(c)
		assert.Contains(t, []string{"", "ok"}, string(got), bad.name)
	}
}

// withBystander starts the rig's listener with a Conn that nothing in the test may disturb.
func withBystander(t *testing.T, r *rig) (check func()) {
	r.mayOverrun = true
	r.server.cfg.ResumeWindow = time.Millisecond
	client, server := r.pair()
	return func() {
		works(t, client, server)
		assert.Zero(t, client.Stats().Reconnects)
	}
}

func TestNonsenseFromADialerEndsThatLinkAlone(t *testing.T) {
	each(t, bothPools(providers()), func(t *testing.T, r *rig) {
		defer withBystander(t, r)()
		feedBadFrames(t, r.server, func(n int) (*peer, *transport.Conn) { return r.dialingPeer(byte(n)) })
	})
}

func TestNonsenseFromAListenerEndsTheLink(t *testing.T) {
	r := newRig(t, onMem)
	r.mayOverrun, r.client.cfg.ResumeWindow = true, time.Millisecond
	var ln verbs.Listener
	feedBadFrames(t, r.client, func(int) (*peer, *transport.Conn) {
		ln = r.listenByHand()
		defer ln.Close()
		return r.listeningPeer(ln)
	})
}

func TestOversizedSendEndsThatLinkAlone(t *testing.T) {
	each(t, bothPools(providers()), func(t *testing.T, r *rig) {
		r.server.cfg.BufferSize = 1 << 10
		defer withBystander(t, r)()
		p, c := r.dialingPeer(1)
		p.send(frame(codec.Frame{}, make([]byte, p.hello.RecvSize)))
		failsWith(t, readError(c), transport.ErrResumeExpired)
	})
}

func TestBadMessagesEndTheConn(t *testing.T) {
	fragment := func(kind codec.FragmentKind, announced, n int) []byte {
		header := codec.FragmentHeader(kind, announced)
		return append(header[:], make([]byte, n)...)
	}
	for name, stream := range map[string][]byte{
		"unknown kind":       fragment(3, 0, 0),
		"abort with a body":  fragment(codec.FragmentAbort, 1, 1),
		"huge":               fragment(codec.FragmentLast, codec.MaxFragment, 0),
		"too large in parts": append(fragment(codec.FragmentMore, 600, 600), fragment(codec.FragmentLast, 401, 401)...),
		"ends in a header":   {0x40, 0},
		"ends in a fragment": fragment(codec.FragmentLast, 10, 9),
		"ends unfinished":    fragment(codec.FragmentMore, 10, 10),
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, onMem)
			defer withBystander(t, r)()
			p, c := r.dialingPeer(1)
			p.send(frame(codec.Frame{Flags: codec.FrameMessages | codec.FrameFIN}, append(fragment(codec.FragmentLast, 3, 3), stream...)))
			expectMessage(t, c, make([]byte, 3))
			for range 2 {
				failsWith(t, receiveError(limited(t), c), codec.ErrMalformed)
			}
			p.awaitHangUp()
		})
	}
}

func refusal(t *testing.T, err error) codec.Refusal {
	t.Helper()
	var reject *verbs.RejectError
	require.ErrorAs(t, err, &reject)
	r, err := codec.ParseRefusal(reject.Data)
	require.NoError(t, err)
	return r
}

func changedHello(change func(*codec.Hello)) []byte {
	h := goodHello
	change(&h)
	return h.Append(nil)
}

var badHellos = []struct {
	name    string
	data    []byte
	verdict codec.Verdict
	err     error
}{
	{"none, as from rping", nil, codec.WrongService, transport.ErrForeignPeer},
	{"foreign", []byte("\xf6\xab\x0e\x18\x01\x00\x00\x00"), codec.WrongService, transport.ErrForeignPeer},
	{"cut short", goodHello.Append(nil)[:7], codec.WrongService, transport.ErrForeignPeer},
	{"RPC", changedHello(func(h *codec.Hello) { h.Service = codec.ServiceRPC }), codec.WrongService, transport.ErrForeignPeer},
	{"few credits", changedHello(func(h *codec.Hello) { h.Credits = 2 }), codec.WrongService, transport.ErrForeignPeer},
	{"many credits", changedHello(func(h *codec.Hello) { h.Credits = 65535 }), codec.WrongService, transport.ErrForeignPeer},
	{"small buffers", changedHello(func(h *codec.Hello) { h.RecvSize = 32 }), codec.WrongService, transport.ErrForeignPeer},
	{"earlier version", []byte("xprt\x01\x14\x01\x00\x00\x01\x00\x40\x00\x10\x00\x00\x00\x00\x00\x37"), codec.WrongVersion, transport.ErrVersion},
	{"later version", changedHello(func(h *codec.Hello) { h.Version++ }), codec.WrongVersion, transport.ErrVersion},
}

func TestBadHellosAreRefusedWithAReason(t *testing.T) {
	each(t, providers(), func(t *testing.T, r *rig) {
		defer withBystander(t, r)()
		for _, bad := range badHellos {
			p, err := r.connect(bad.data)
			got := refusal(t, err)
			assert.Equal(t, bad.verdict, got.Verdict, bad.name)
			assert.NotEmpty(t, got.Reason, bad.name)
			p.close()
		}
		assert.EqualValues(t, len(badHellos), r.ln.Stats().Refused)
	})
}

func (r *rig) startDial() task { return start(func() error { _, err := r.tryDial(); return err }) }

func TestDialChecksTheListenersHello(t *testing.T) {
	each(t, providers(), func(t *testing.T, r *rig) {
		ln := r.listenByHand()
		for _, bad := range badHellos {
			dialing := r.startDial()
			p := r.answer(ln, bad.data)
			failsWith(t, dialing.wait(t), bad.err)
			p.close()
		}
	})
}

func TestDialChecksTheConfirmation(t *testing.T) {
	r := newRig(t, onMem)
	ln := r.listenByHand()
	confirm := func(v codec.Verdict, body []byte) []byte { return codec.Confirm{Verdict: v, Body: body}.Append(nil) }
	for _, bad := range []struct {
		msg []byte
		err error
	}{
		{[]byte("SSH-2.0-OpenSSH\r\n"), transport.ErrForeignPeer},
		{confirm(codec.Accepted, nil), codec.ErrMalformed},
		{confirm(codec.Accepted, codec.StreamState{Window: 1}.Append(nil)), codec.ErrMalformed},
		{confirm(codec.Accepted, codec.StreamState{Window: 4096, Ack: 1}.Append(nil)), codec.ErrMalformed},
		{confirm(codec.Busy, []byte("\x1b[2J\nforged line")), transport.ErrRefused},
		{confirm(200, bytes.Repeat([]byte("long"), 1000)), transport.ErrRefused},
	} {
		dialing := r.startDial()
		p := r.answer(ln, goodHello.Append(nil))
		p.receive()
		p.send(bad.msg)
		err := dialing.wait(t)
		failsWith(t, err, bad.err)
		assert.Regexp(t, `^[ -~]{1,400}$`, err.Error(), "a peer's text is quoted and bounded")
		p.close()
	}
}

func TestBadCommitsMakeNoConn(t *testing.T) {
	each(t, bothPools(providers()), func(t *testing.T, r *rig) {
		defer withBystander(t, r)()
		for id, state := range [][]byte{nil, {1}, codec.StreamState{Window: 1}.Append(nil), codec.StreamState{Window: 4096, Ack: 1}.Append(nil)} {
			msg := codec.Commit{ID: [16]byte{byte(id)}, Generation: 1, State: state}.Append(nil)
			if state == nil {
				msg = []byte("rdma-ping-0: ABCDEFGHIJKLMNOPQRSTUVWXYZ")
			}
			p := r.connected()
			p.send(msg)
			p.awaitHangUp()
			p.close()
		}
		client, server := r.pair() // Accept has nothing else to give
		works(t, client, server)
		eventually(t, "only the two good Conns are left", func() bool { return r.ln.Stats().Conns == 2 })
	})
}

func TestOnlyTheRightCommitDisplacesALink(t *testing.T) {
	each(t, providers(), func(t *testing.T, r *rig) {
		r.listen()
		owner, c := r.dialingPeer(1)
		resume := codec.Commit{ID: [16]byte{1}, Generation: 2, Resume: true, State: goodState.Append(nil)}
		wrong := resume
		wrong.ID[15] = 1
		assert.Equal(t, codec.Unknown, r.connected().commit(wrong).Verdict)
		assert.Equal(t, codec.Stale, r.connected().commit(firstCommit(1)).Verdict)
		refused := r.connected()
		refused.commit(wrong)
		refused.send(frame(codec.Frame{}, []byte("intruder")))
		refused.awaitHangUp()

		owner.send(frame(codec.Frame{}, []byte("owner")))
		expect(t, c, []byte("owner"))
		assert.Zero(t, c.Stats().Reconnects)
		assert.Equal(t, 1, r.ln.Stats().Conns)

		next := r.connected()
		state, err := codec.ParseStreamState(next.commit(resume).Body)
		require.NoError(t, err)
		assert.EqualValues(t, len("owner"), state.Ack)
		owner.awaitHangUp()
		next.send(frame(codec.Frame{Seq: state.Ack, Flags: codec.FrameFIN | codec.FrameClosed}, []byte("next")))
		expect(t, c, []byte("next"))
		expectEOF(t, c)
	})
}

// Flags that this release does not know, and those that are not true yet, change nothing.
func TestIdleFlagsAreIgnored(t *testing.T) {
	r := newRig(t, onMem)
	ln := r.listenByHand()
	p, c := r.listeningPeer(ln)
	p.send(frame(codec.Frame{Flags: 0xff00&^codec.FrameNotices | codec.FrameBye | codec.FrameClosedSeen}, []byte("a")))
	p.send(frame(codec.Frame{Seq: 1, Flags: codec.FrameFIN | codec.FrameClosed | codec.FrameBye}, []byte("b")))
	expect(t, c, []byte("ab"))
	expectEOF(t, c)
}

func TestForeignTCPClientsDisturbNobody(t *testing.T) {
	r := newRig(t, onTCP)
	defer withBystander(t, r)()
	for _, text := range []string{"GET / HTTP/1.1\r\nUser-Agent: curl\r\n\r\n", "\x16\x03\x01\x02\x00\x01", string(noiseBytes(1, 4096))} {
		c, err := net.Dial("tcp", r.ln.Addr().String())
		require.NoError(t, err)
		defer c.Close()
		write(t, c, []byte(text))
		_ = start(func() error { _, err := io.ReadAll(c); return err }).wait(t) // an end or a reset
	}
	assert.Equal(t, 1, r.ln.Stats().Conns)
}
