package soft

import (
	"errors"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/verbs"
)

func TestGreetingLimits(t *testing.T) {
	for word, limit := range map[string]int{
		wordConnect: verbs.MaxConnectData, wordAccept: verbs.MaxAcceptData, wordReject: verbs.MaxRejectData,
	} {
		_, err := parseGreeting(greeting{word, verbs.ConnParams{Data: make([]byte, limit)}}.encode())
		require.NoError(t, err)
		_, err = parseGreeting(greeting{word, verbs.ConnParams{Data: make([]byte, limit+1)}}.encode())
		require.ErrorIs(t, err, verbs.ErrForeignPeer)
	}
}

func FuzzGreeting(f *testing.F) {
	for _, s := range []string{
		"XPRT/1 connect 010203046869\r\n\r\n", "XPRT/1 reject 00000000\r\n\r\n", "XPRT/22 x", "XPRT/ ", "XPRT/01 ",
		"XPRT/1 accept 00000008\r\n\r\n", "XPRT/1 \n", "XPRT/1 " + strings.Repeat("a", maxGreeting),
	} {
		f.Add([]byte(s))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		g, err := parseGreeting(b)
		switch {
		case errors.Is(err, errIncomplete):
			require.Less(t, len(b), maxGreeting)
		case err != nil:
			require.True(t, errors.Is(err, verbs.ErrForeignPeer) || errors.Is(err, verbs.ErrVersion))
		default:
			require.True(t, strings.EqualFold(string(b), string(g.encode())))
			for n := range b {
				_, err := parseGreeting(b[:n])
				require.ErrorIs(t, err, errIncomplete)
			}
		}
	})
}

func FuzzHeader(f *testing.F) {
	for kind := range frameClose + 2 {
		f.Add((&header{kind: kind, length: uint32(frameClose-kind) &^ 1, rkey: 2, addr: 3}).append(nil))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		var h header
		switch size := h.parse(b); {
		case size == 0:
			require.Less(t, len(b), paddedHeader)
		case size > 0:
			used := shortHeader
			if h.hasKey() {
				used = longHeader
			}
			require.Equal(t, append(b[:used:used], make([]byte, size-used)...), h.append(nil))
			require.LessOrEqual(t, h.payload(), maxMessage)
		}
	})
}
