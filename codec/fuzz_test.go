package codec_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/codec"
)

// fuzzDecoder checks that parse refuses input with a known error, or else returns a value that
// survives being encoded and decoded again.
func fuzzDecoder[T interface{ Append([]byte) []byte }](f *testing.F, golden []byte, parse func([]byte) (T, error)) {
	for n := range len(golden) + 1 {
		f.Add(golden[:n])
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		value, err := parse(b[:len(b):len(b)])
		if err != nil {
			require.True(t, errors.Is(err, codec.ErrMalformed) || errors.Is(err, codec.ErrNoMagic), "%v", err)
			return
		}
		again, err := parse(value.Append(nil))
		require.NoError(t, err)
		require.Equal(t, value, again)
	})
}

func FuzzHello(f *testing.F)       { fuzzDecoder(f, goldenAddresses, codec.ParseHello) }
func FuzzRefusal(f *testing.F)     { fuzzDecoder(f, goldenRefusal, codec.ParseRefusal) }
func FuzzCommit(f *testing.F)      { fuzzDecoder(f, goldenCommit, codec.ParseCommit) }
func FuzzConfirm(f *testing.F)     { fuzzDecoder(f, goldenConfirm, codec.ParseConfirm) }
func FuzzStreamState(f *testing.F) { fuzzDecoder(f, goldenState, codec.ParseStreamState) }

func FuzzFrame(f *testing.F) {
	f.Add(goldenFrame)
	f.Add(goldenFrame[:codec.FrameHeaderSize-1])
	f.Fuzz(func(t *testing.T, b []byte) {
		var frame codec.Frame
		payload, err := frame.Parse(b[:len(b):len(b)])
		if len(b) < codec.FrameHeaderSize {
			require.ErrorIs(t, err, codec.ErrMalformed)
			return
		}
		require.NoError(t, err)
		again := make([]byte, codec.FrameHeaderSize)
		frame.Put(again)
		require.Equal(t, b, append(again, payload...))
	})
}

func FuzzFragmentHeader(f *testing.F) {
	for kind := range uint32(4) {
		f.Add(kind << 30)
		f.Add(kind<<30 | 1)
	}
	f.Fuzz(func(t *testing.T, word uint32) {
		header := [4]byte{byte(word >> 24), byte(word >> 16), byte(word >> 8), byte(word)}
		kind, n, err := codec.ParseFragmentHeader(header)
		if word > 2<<30 {
			require.ErrorIs(t, err, codec.ErrMalformed)
			return
		}
		require.NoError(t, err)
		require.Equal(t, header, codec.FragmentHeader(kind, n))
	})
}
