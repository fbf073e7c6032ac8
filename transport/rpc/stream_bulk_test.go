package rpc

import (
	"context"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/codec"
)

// The servers here are on a net.Pipe, which holds the client's writer up until they read.

const manyPieces = 300001

func (w tcpPeer) recvRecord() (codec.RecordHeader, []byte) {
	w.t.Helper()
	h, body, err := codec.ParseRecordHeader(w.recv())
	require.NoError(w.t, err)
	return h, body
}

func TestACallThatIsGivenUpHalfSentArrivesUnchanged(t *testing.T) {
	r := newRig(t, streamDevice)
	c, w := r.tcpXprtServer()
	ctx, cancel := context.WithCancel(r.ctx())
	data := pattern(manyPieces)
	done := start(ctx, c, &Call{Proc: procEcho, Data: data})
	announced, _ := w.recvRecord()
	w.send(codec.RecordHeader{Kind: codec.RecordGrant, XID: announced.XID}.Append(nil))
	size := w.recvMark()

	cancel()
	require.ErrorIs(t, await(t, done), context.Canceled)
	clear(data)
	want := append(callBytes(announced.XID, procEcho), opaque(pattern(manyPieces))...)
	requireSame(t, want, w.read(size)[codec.RecordHeaderSize:], "the caller's memory was read after its return")
	notice, _ := w.recvRecord()
	require.Equal(t, codec.RecordHeader{Kind: codec.RecordNotice, XID: announced.XID, Code: uint32(codec.NoticeCancel)}, notice)
}

func TestACallThatIsAnsweredHalfSentArrivesUnchanged(t *testing.T) {
	r := newRig(t, streamDevice)
	c, w := r.tcpServer(Config{})
	data := pattern(manyPieces)
	done := start(r.ctx(), c, &Call{Proc: procEcho, Data: data})
	size, xid := w.recvMark(), word(w.read(4), 0)

	w.send(replyBytes(xid))
	require.NoError(t, await(t, done))
	clear(data)
	want := append(callBytes(xid, procEcho), opaque(pattern(manyPieces))...)
	requireSame(t, want[4:], w.read(size-4), "the caller's memory was read after its return")
}

func TestAReplyStopsLandingWhenItsCallIsGivenUp(t *testing.T) {
	r := newRig(t, streamDevice)
	c, w := r.tcpXprtServer()
	ctx, cancel := context.WithCancel(r.ctx())
	into := make([]byte, manyPieces)
	done := start(ctx, c, &Call{Proc: procEcho, Into: into})
	call, _ := w.recvRecord()
	reply := slices.Concat(codec.RecordHeader{Kind: codec.RecordReply, XID: call.XID, Size: manyPieces}.Append(nil),
		replyBytes(call.XID), words(manyPieces), pattern(manyPieces))
	reply = append(codec.AppendMark(nil, len(reply)), reply...)
	_, err := w.Write(reply[:manyPieces/2])
	require.NoError(t, err)

	cancel()
	require.ErrorIs(t, await(t, done), context.Canceled)
	requireSame(t, pattern(manyPieces)[:1000], into[:1000], "it lands as it arrives")
	clear(into)
	_, err = w.Write(reply[manyPieces/2:])
	require.NoError(t, err)
	eventually(t, "the slot is free", func() bool { return c.Stats().InFlight == 0 })
	requireSame(t, make([]byte, manyPieces), into)
}
