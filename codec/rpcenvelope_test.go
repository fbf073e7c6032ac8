package codec_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/codec"
)

func TestEnvelopeBytes(t *testing.T) {
	require.Equal(t, rpcHex("0001 0001 0002 6b 7676 01 00"), codec.AppendEnvelope(nil, map[string]string{"k": "vv"}, 5))

	for _, bad := range [][]byte{
		nil, rpcHex("0000"), rpcHex("0000 04 00000000"), rpcHex("0000 02 00"), rpcHex("0001 0001 0001 6b"),
		rpcHex("0002 00000000 00000000 00"),
		codec.AppendEnvelope(nil, map[string]string{"k": strings.Repeat("v", codec.MaxMetadata)}, 0),
	} {
		_, _, err := codec.ParseEnvelope(bad)
		require.ErrorIs(t, err, codec.ErrMalformed, "%x", bad)
	}
}

func FuzzEnvelope(f *testing.F) {
	f.Add(codec.AppendEnvelope(nil, map[string]string{"": "a", "b": ""}, 0))
	f.Fuzz(func(t *testing.T, b []byte) {
		metadata, args, err := codec.ParseEnvelope(b)
		if err != nil {
			require.ErrorIs(t, err, codec.ErrMalformed)
			return
		}
		again := codec.AppendEnvelope(nil, metadata, len(args))
		require.LessOrEqual(t, len(again), codec.MaxEnvelope)
		require.Zero(t, (len(again)+len(args))%4)
		got, rest, err := codec.ParseEnvelope(append(again, args...))
		require.NoError(t, err)
		require.Equal(t, metadata, got)
		require.Equal(t, string(args), string(rest))
	})
}
