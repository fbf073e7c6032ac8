package rpcrdma

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/codec"
)

func TestHeaderShortcutsAgreeWithTheCodec(t *testing.T) {
	for _, h := range []codec.RDMAHeader{
		{}, {Timeout: 1}, {Proc: codec.ProcNoMsg}, {Proc: codec.ProcAbandon}, {HasReply: true},
		{Writes: make([]codec.Chunk, 1)}, {Reads: make([]codec.ReadSegment, 1)},
	} {
		for h.Version = range uint32(3) {
			h.XID, h.Credits = 7, 9
			msg := h.Append(nil)
			require.Equal(t, msg, putHeader(bytes.Repeat([]byte{0xff}, 100), &h))

			msg = append(msg, make([]byte, 16)...)
			for n := range len(msg) {
				want, got := codec.RDMAHeader{Timeout: 5, HasReply: true}, codec.RDMAHeader{Timeout: 5, HasReply: true}
				wantBody, wantErr := want.Parse(msg[:n])
				body, err := parseHeader(&got, msg[:n])
				require.Equal(t, wantErr, err)
				require.Equal(t, wantBody, body)
				require.Equal(t, want, got)
			}
		}
	}
}
