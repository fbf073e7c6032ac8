package rpc

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/verbs/soft"
)

// sharingClient connects a raw xprt client that can be served from an SRQ.
func (r *rig) sharingClient(id byte) *raw {
	hello := codec.Hello{Version: codec.Version, Service: codec.ServiceRPC, RecvSize: rawSize, Credits: rawDepth}
	w := r.rawClient(hello.Append(linuxData()))
	w.sendBytes(codec.Commit{ID: [16]byte{id}, Generation: 1}.Append(nil))
	w.recvBytes()
	return w
}

func TestIdleClientPinsLittleOnTheServer(t *testing.T) {
	const clients = 32 // the SRQ grows by enough for that many at a time
	limitPinning(t, 1<<30)
	r := newRig(t, memWith(soft.Personality{Name: "pinned", Pinned: true, PinnedQueues: true}))
	r.listen(Config{})
	connect := func(from, to byte) {
		for id := from; id < to; id++ {
			r.sharingClient(id)
		}
	}
	connect(0, 20) // the first have receives of their own
	before := mem.Process.Used()
	connect(20, 20+clients)
	each := (mem.Process.Used() - before) / clients
	t.Logf("%d bytes for each client", each)
	require.Positive(t, each)
	require.LessOrEqual(t, each, int64(64<<10))
}
