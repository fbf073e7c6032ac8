package rpc

import (
	"testing"

	"github.com/stretchr/testify/require"
)

// The servers here are on a net.Pipe, which holds the client's writer up until they read.

const manyPieces = 300001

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
