package codec_test

import (
	"encoding/hex"
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/codec"
)

var (
	handle  = codec.Handle{Token: 0x0102030405060708, Serial: 9, Size: 0x1000, Writable: true}
	extents = extentList{{Handle: handle, Offset: 16, Length: 3}}
)

type extentList []codec.Extent

func (l extentList) Append(b []byte) []byte { return codec.AppendExtents(b, l) }

func TestExportsOnTheWire(t *testing.T) {
	const handleBytes = "0102030405060708" + "0000000000000009" + "8000000000001000"
	for want, got := range map[string][]byte{
		handleBytes: handle.Append(nil),
		"00000001" + handleBytes + "0000000000000010" + "00000003": extents.Append(nil),
		"0000000400000002": codec.ExportResult{Status: codec.ExportReadOnly, Index: 2}.Append(nil),
	} {
		require.Equal(t, want, hex.EncodeToString(got))
	}
}

func TestAHandleAllowsItsRangeAlone(t *testing.T) {
	require.Equal(t, codec.ExportOK, handle.Allows(0, 0x1000, true))
	require.Equal(t, codec.ExportOK, handle.Allows(0x1000, 0, true))
	for _, r := range [][2]int64{{-1, 1}, {1, 0x1000}, {0x1001, 0}, {math.MaxInt64, math.MaxInt64}} {
		require.Equal(t, codec.ExportOutOfRange, handle.Allows(r[0], r[1], false))
	}
	require.Equal(t, codec.ExportReadOnly, codec.Handle{Size: 1}.Allows(0, 1, true))
}

func FuzzExtents(f *testing.F) {
	fuzzDecoder(f, extents.Append(nil), func(b []byte) (extentList, error) {
		l, _, err := codec.ParseExtents(b)
		return l, err
	})
}
