package soft_test

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/soft"
)

// These tests play the peer with bytes of their own, built from the package comment.

const (
	kindSend = iota + 1
	kindWrite
	kindRead
	kindResponse
	kindTerminate
	kindClose
)

func frame(kind byte, length int, payload string) []byte {
	b := binary.BigEndian.AppendUint32([]byte{kind, 0, 0, 0}, uint32(length))
	return append(padded(b, length), payload...)
}

func padded(header []byte, length int) []byte {
	if length >= 512 && header[0] != kindRead {
		return append(header, make([]byte, 32-len(header))...)
	}
	return header
}

func rdmaFrame(kind byte, length int, rkey uint32, addr uint64, payload string) []byte {
	b := binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint32(frame(kind, length, "")[:8], rkey), addr)
	return append(padded(b, length), payload...)
}

func terminate(code byte) []byte { return []byte{kindTerminate, code, 0, 0, 0, 0, 0, 0} }

type rawPeer struct {
	t    testing.TB
	conn *net.TCPConn
}

func dialRaw(t testing.TB, l verbs.Listener) rawPeer {
	c := must(net.DialTCP("tcp", nil, l.Addr().(*net.TCPAddr)))
	t.Cleanup(func() { _ = c.SetLinger(0); _ = c.Close() })
	require.NoError(t, c.SetDeadline(time.Now().Add(testTimeout)))
	return rawPeer{t, c}
}

func (p rawPeer) write(frames ...[]byte) { must(p.conn.Write(slices.Concat(frames...))) }

func (p rawPeer) read(n int) []byte {
	b := make([]byte, n)
	must(io.ReadFull(p.conn, b))
	return b
}

// rest reads until the device hangs up.
func (p rawPeer) rest() []byte {
	b, err := io.ReadAll(p.conn)
	require.NotErrorIs(p.t, err, os.ErrDeadlineExceeded)
	return b
}

// rawPair returns a raw dialer and its acceptor, which has heard from it.
func rawPair(t testing.TB, p verbs.Provider, s endConfig) (rawPeer, *end) {
	l := listen(t, p, verbs.ListenOptions{})
	peer := dialRaw(t, l)
	peer.write([]byte("XPRT/1 connect 02020000\r\n\r\n"))
	e := accept(t, l, s)
	require.Equal(t, "XPRT/1 accept 020200", string(peer.read(26)[:20]))
	e.recv(firstRecv, e.mem)
	peer.write(frame(kindSend, 0, ""))
	e.expect(firstRecv, verbs.StatusOK)
	return peer, e
}

func TestGoldenHandshake(t *testing.T) {
	const request = "XPRT/1 connect 010203046869\r\n\r\n"
	got := make([]byte, len(request))
	addr := plainServer(t, func(c net.Conn) {
		must(io.ReadFull(c, got))
		must(io.WriteString(c, "XPRT/1 accept 01090000796f\r\n\r\n"))
	})
	answer, err := resolve(t, soft.TCP(), addr, endConfig{}).ep.Connect(t.Context(), verbs.ConnParams{
		Data: []byte("hi"), InitiatorDepth: 1, ResponderDepth: 2, Retries: 3, RNRRetries: 4,
	})
	require.NoError(t, err)
	require.Equal(t, request, string(got))
	require.Equal(t, verbs.ConnParams{Data: []byte("yo"), InitiatorDepth: 1, ResponderDepth: 1}, answer)

	l := listen(t, soft.TCP(), verbs.ListenOptions{})
	peer := dialRaw(t, l)
	peer.write([]byte(request))
	ep, offer, err := l.Next()
	require.NoError(t, err)
	defer ep.Close()
	require.Equal(t, verbs.ConnParams{Data: []byte("hi"), InitiatorDepth: 2, ResponderDepth: 1, Retries: 3, RNRRetries: 4}, offer)
	require.NoError(t, ep.Reject([]byte("no")))
	require.Equal(t, "XPRT/1 reject 000000006e6f\r\n\r\n", string(peer.rest()))
}

func TestGoldenFrames(t *testing.T) {
	onTCP(t, func(t *testing.T, mk newProvider) {
		peer, e := rawPair(t, mk(soft.Personality{}), endConfig{})
		expect := func(text string) {
			want := must(hex.DecodeString(strings.ReplaceAll(text, " ", "")))
			require.Equal(t, want, peer.read(len(want)))
		}
		copy(e.mem, "hi")
		wr := verbs.SendWR{Buf: e.mem[:2], LKey: e.mr.LKey(), RKey: 0x180, RemoteAddr: 0x1000}
		e.post(wr)
		expect("01 00 0000 00000002 6869")
		wr.Op = verbs.OpWrite
		e.post(wr)
		expect("02 00 0000 00000002 00000180 0000000000001000 6869")
		wr.Op, wr.Flags = verbs.OpRead, verbs.SendSignaled
		e.post(wr)
		expect("03 00 0000 00000002 00000180 0000000000001000")
		peer.write(frame(kindResponse, 2, "yo"))
		e.expect(0, verbs.StatusOK)
		peer.write(rdmaFrame(kindRead, 2, e.mr.RKey(), e.mr.Addr(), ""))
		expect("04 00 0000 00000002 796f")
		for length, header := range map[int]string{511: "01 00 0000 000001ff", 512: "01 00 0000 00000200" + strings.Repeat("00", 24)} {
			e.post(verbs.SendWR{Buf: e.mem[:length], LKey: e.mr.LKey()})
			expect(header + "796f" + strings.Repeat("00", length-2))
		}
		peer.write(frame(kindSend, 0, ""))
		expect("05 03 0000 00000000")
	})
}

func TestFramesSplitAnywhere(t *testing.T) {
	onTCP(t, func(t *testing.T, mk newProvider) {
		peer, e := rawPair(t, mk(soft.Personality{}), endConfig{})
		long := strings.Repeat("g", 512)
		stream := slices.Concat(
			rdmaFrame(kindWrite, 3, e.mr.RKey(), e.mr.Addr()+3, "def"),
			rdmaFrame(kindWrite, len(long), e.mr.RKey(), e.mr.Addr()+6, long),
			frame(kindSend, 3, "abc"),
		)
		for cut := range stream {
			clear(e.mem)
			e.recv(firstRecv, e.mem[:3])
			peer.write(stream[:cut])
			require.Empty(t, e.polled())
			peer.write(stream[cut:])
			e.expect(firstRecv, verbs.StatusOK)
			require.Equal(t, "abcdef"+long+"\x00", string(e.mem[:7+len(long)]))
		}
	})
}

func TestMalformedFrameEndsOneLink(t *testing.T) {
	onTCP(t, func(t *testing.T, mk newProvider) {
		p := mk(soft.Personality{})
		a, b := pair(t, p, endConfig{})
		for _, c := range []struct {
			name  string
			code  byte
			bytes func(key uint32, addr uint64) []byte
		}{
			{"text", 0, func(uint32, uint64) []byte { return []byte("GET / HTTP/1.1\r\n") }},
			{"zeros", 0, func(uint32, uint64) []byte { return make([]byte, 8) }},
			{"reserved bits", 0, func(uint32, uint64) []byte { return []byte{1, 0, 0, 1, 0, 0, 0, 0} }},
			{"unknown code", 0, func(uint32, uint64) []byte { return terminate(5) }},
			{"over the limit", 0, func(uint32, uint64) []byte { return frame(kindSend, 1<<30+1, "") }},
			{"unasked response", 0, func(uint32, uint64) []byte { return frame(kindResponse, 1, "x") }},
			{"over the receive", 1, func(uint32, uint64) []byte { return frame(kindSend, 4097, "x") }},
			{"wrong key", 2, func(k uint32, a uint64) []byte { return rdmaFrame(kindWrite, 1, k+1, a, "x") }},
			{"wild key", 2, func(_ uint32, a uint64) []byte { return rdmaFrame(kindWrite, 1, 1<<32-1, a, "x") }},
			{"other domain", 2, func(uint32, uint64) []byte { return rdmaFrame(kindRead, 1, b.mr.RKey(), b.mr.Addr(), "") }},
			{"before the start", 2, func(k uint32, a uint64) []byte { return rdmaFrame(kindWrite, 2, k, a-1, "xx") }},
			{"past the end", 2, func(k uint32, a uint64) []byte { return rdmaFrame(kindWrite, 2, k, a+4095, "xx") }},
			{"wrapping", 2, func(k uint32, _ uint64) []byte { return rdmaFrame(kindRead, 2, k, 1<<64-1, "") }},
		} {
			peer, e := rawPair(t, p, endConfig{})
			e.recv(firstRecv, e.mem)
			peer.write(c.bytes(e.mr.RKey(), e.mr.Addr()))
			require.Equal(t, terminate(c.code), peer.rest(), c.name)
			require.NotEqual(t, verbs.StatusOK, e.next().Status, c.name)
			e.await(verbs.EventDisconnected)
			require.Equal(t, make([]byte, len(e.mem)), e.mem, c.name)
		}
		b.recv(firstRecv, b.mem)
		a.send(1, nil)
		b.expect(firstRecv, verbs.StatusOK)
	})
}

func TestResponseOfTheWrongLength(t *testing.T) {
	onTCP(t, func(t *testing.T, mk newProvider) {
		peer, e := rawPair(t, mk(soft.Personality{}), endConfig{})
		e.post(verbs.SendWR{Op: verbs.OpRead, Buf: e.mem[:2], LKey: e.mr.LKey()})
		peer.write(frame(kindResponse, 3, "xxx"))
		require.NotEqual(t, verbs.StatusOK, e.next().Status)
		require.Equal(t, []byte{0, 0, 0}, e.mem[:3])
	})
}

const tooMuch = 32 << 20 // for the sockets' buffers

func TestReadFloodEndsTheLink(t *testing.T) {
	onTCP(t, func(t *testing.T, mk newProvider) {
		peer, e := rawPair(t, mk(soft.Personality{}), endConfig{mem: tooMuch})
		peer.write(bytes.Repeat(rdmaFrame(kindRead, tooMuch, e.mr.RKey(), e.mr.Addr(), ""), 3))
		e.await(verbs.EventDisconnected)
	})
}

// revocations are the ways to take memory back. Each exposes e.mem, and returns its key.
var revocations = map[string]func(e *end) (rkey uint32, revoke func() error){
	"MR.Close": func(e *end) (uint32, func() error) { return e.mr.RKey(), e.mr.Close },
	"QP.Close": func(e *end) (uint32, func() error) { return e.mr.RKey(), e.qp.Close },
	"Window.Close": func(e *end) (uint32, func() error) {
		w := bindAll(e)
		return w.RKey(), w.Close
	},
	"OpInvalidate": func(e *end) (uint32, func() error) {
		w := bindAll(e)
		return w.RKey(), func() error {
			e.post(verbs.SendWR{ID: 7, Op: verbs.OpInvalidate, RKey: w.RKey(), Flags: verbs.SendSignaled})
			e.expect(7, verbs.StatusOK)
			return nil
		}
	},
}

func bindAll(e *end) verbs.Window {
	w := must(e.pd.(verbs.WindowAllocator).AllocWindow())
	e.t.Cleanup(func() { _ = w.Close() })
	e.post(verbs.SendWR{Op: verbs.OpBind, Buf: e.mem, RKey: w.RKey(), Bind: &verbs.Bind{
		Window: w, Region: e.mr, Access: verbs.AccessRemoteRead | verbs.AccessRemoteWrite,
	}})
	return w
}

func TestRevokeInMidWrite(t *testing.T) {
	onTCP(t, func(t *testing.T, mk newProvider) {
		for name, expose := range revocations {
			for _, size := range []int{100, 20000} { // staged, and read into place
				peer, e := rawPair(t, mk(soft.Personality{}), endConfig{mem: size})
				rkey, revoke := expose(e)
				peer.write(rdmaFrame(kindWrite, size, rkey, e.mr.Addr(), "x"))
				eventually(t, "the first byte", func() bool { return soft.Placed(e.qp) == 1 })
				require.NoError(t, revoke())
				_, _ = peer.conn.Write(bytes.Repeat([]byte("x"), size-1))
				peer.rest()
				require.Equal(t, 1, bytes.Count(e.mem, []byte("x")), name)
			}
		}
	})
}

func TestRevokeInMidRead(t *testing.T) {
	onTCP(t, func(t *testing.T, mk newProvider) {
		for name, expose := range revocations {
			peer, e := rawPair(t, mk(soft.Personality{}), endConfig{mem: tooMuch})
			rkey, revoke := expose(e)
			peer.write(rdmaFrame(kindRead, tooMuch, rkey, e.mr.Addr(), ""))
			eventually(t, "a full socket", func() bool { return soft.Blocked(e.qp) })
			require.NoError(t, revoke())
			for i := 0; i < tooMuch; i += 4096 {
				e.mem[i] = 'x'
			}
			got := peer.rest()
			require.Less(t, len(got), tooMuch, name)
			require.Equal(t, -1, bytes.IndexByte(got, 'x'), name)
		}
	})
}

func TestRevokeInMidSend(t *testing.T) {
	onTCP(t, func(t *testing.T, mk newProvider) {
		peer, e := rawPair(t, mk(soft.Personality{}), endConfig{mem: tooMuch})
		e.send(1, e.mem)
		require.NoError(t, e.mr.Close())
		done := make(chan []byte)
		go func() { done <- peer.rest() }()
		e.expect(1, verbs.StatusLocalProtection)
		e.close()
		require.Less(t, len(<-done), tooMuch)
	})
}

// What was reported as sent arrives, though the sender closes at once and the reader is late.
func TestCloseDeliversWhatWasSent(t *testing.T) {
	onTCP(t, func(t *testing.T, mk newProvider) {
		const size = 100 << 10
		peer, e := rawPair(t, mk(soft.Personality{}), endConfig{mem: size})
		e.send(1, e.mem)
		e.expect(1, verbs.StatusOK)
		e.close()
		require.Equal(t, 32+size, len(peer.rest()))
	})
}

func TestCloseFrame(t *testing.T) {
	onTCP(t, func(t *testing.T, mk newProvider) {
		peer, e := rawPair(t, mk(soft.Personality{}), endConfig{})
		peer.write(frame(kindClose, 0, ""))
		require.Empty(t, peer.rest())
		e.await(verbs.EventDisconnected)
		require.False(t, e.events[verbs.EventQPError].Load())
	})

	got := make(chan []byte, 1)
	addr := plainServer(t, func(c net.Conn) {
		must(io.ReadFull(c, make([]byte, len("XPRT/1 connect 00000000\r\n\r\n"))))
		must(io.WriteString(c, "XPRT/1 accept 00000000\r\n\r\n"))
		got <- rawPeer{t, c.(*net.TCPConn)}.read(16)
	})
	e := resolve(t, soft.NewPortableTCP(soft.Personality{}), addr, endConfig{})
	require.NoError(t, <-e.connect(verbs.ConnParams{}))
	e.send(1, nil)
	e.close()
	require.Equal(t, slices.Concat(frame(kindSend, 0, ""), frame(kindClose, 0, "")), <-got)
}

// FuzzStream sends bytes to a live queue pair, whose memory has a guard on either side.
func FuzzStream(f *testing.F) {
	f.Add(frame(kindSend, 2, "hi"))
	f.Add(slices.Concat(frame(kindResponse, 4, "abcd"), frame(kindSend, 0, ""), terminate(2)))
	f.Add(slices.Concat(rdmaFrame(kindWrite, 2, 0x280, 0, "hi"), rdmaFrame(kindRead, 2, 0x280, 0, "")))
	f.Fuzz(func(t *testing.T, data []byte) {
		peer, e := rawPair(t, soft.NewTCP(soft.Personality{}), endConfig{})
		mr := closeLater(t, must(e.pd.Register(e.mem[64:128], allAccess)))
		e.recv(firstRecv, e.mem[64:80])
		e.post(verbs.SendWR{Op: verbs.OpRead, Buf: e.mem[80:84], LKey: e.mr.LKey(), Flags: verbs.SendSignaled})
		// No fuzzer finds an address, so after the region's key, a small one counts from the region.
		prefix := binary.BigEndian.AppendUint32(nil, mr.RKey())
		data = bytes.Clone(data)
		for i := 0; i+12 <= len(data); i++ {
			if addr := binary.BigEndian.Uint64(data[i+4:]); bytes.HasPrefix(data[i:], prefix) && addr < 256 {
				binary.BigEndian.PutUint64(data[i+4:], mr.Addr()+addr)
			}
		}
		_, _ = peer.conn.Write(data)
		_ = peer.conn.CloseWrite()
		peer.rest()
		e.await(verbs.EventDisconnected)
		require.NoError(t, e.qp.SetError())
		require.ElementsMatch(t, []uint64{0, firstRecv}, ids(e.polled()))
		require.Equal(t, make([]byte, len(e.mem)-64), slices.Concat(e.mem[:64], e.mem[128:]))
	})
}
