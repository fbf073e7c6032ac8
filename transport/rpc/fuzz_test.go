package rpc

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/codec"
)

// FuzzServer sends one message as a client that is not xprt. Whatever it is, the server
// goes on serving others, and nothing leaks.
func FuzzServer(f *testing.F) {
	chunk := codec.Chunk{{Handle: 1, Length: 9000}}
	for _, h := range []codec.RDMAHeader{
		{}, {Proc: codec.ProcError},
		{Writes: []codec.Chunk{chunk}}, {HasReply: true, Reply: chunk},
		{Reads: []codec.ReadSegment{{Position: 44, Segment: chunk[0]}}},
		{Proc: codec.ProcNoMsg, Reads: []codec.ReadSegment{{Segment: chunk[0]}}},
	} {
		h.XID, h.Version = 1, 1
		f.Add(slices.Concat(h.Append(nil), callBytes(1, procFill), words(5000)))
	}
	f.Fuzz(func(t *testing.T, msg []byte) {
		r := newRig(t, memDevice)
		r.listen(Config{Credits: 2, MaxPayload: 1 << 16})
		r.rawClient(linuxData()).sendBytes(msg[:min(len(msg), rawSize)])
		require.NoError(t, count(r.ctx(), r.dial(Config{}), 1, 9000))
	})
}
