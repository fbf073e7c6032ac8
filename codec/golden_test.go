package codec_test

import (
	"encoding/hex"
	"net/netip"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/codec"
)

// wire decodes hexadecimal digits, which spaces divide into fields.
func wire(fields string) []byte {
	b, err := hex.DecodeString(strings.ReplaceAll(fields, " ", ""))
	if err != nil {
		panic(err)
	}
	return b
}

// These bytes are version 2 of the protocol. A change to any of them needs a new version.
var (
	goldenHello     = wire("78707274 02 10 01 01 00010040 0010 5152")
	goldenRefusal   = wire("78707274 02 01 04 66756c6c")
	goldenState     = wire("0102030405060708 1112131415161718 00100000 04000000 08000000")
	goldenCommit    = wire("78707274 43 01 0000 000102030405060708090a0b0c0d0e0f 2122232425262728 aabb")
	goldenConfirm   = wire("78707274 41 06 0000 aabb")
	goldenAddresses = wire("78707274 02 34 01 02 00010040 0010 5152" +
		"00000000000000000000ffffc0000201 0102 20010db8000000000000000000000002 0304")
	goldenFrame = wire("0012 0304 0506 0000 1112131415161718 2122232425262728 3132333435363738 aabb")
)

// pinned checks that value and golden are each other's encoding, and that every prefix shorter
// than least is refused.
func pinned[T interface{ Append([]byte) []byte }](t *testing.T, value T, golden []byte, least int, parse func([]byte) (T, error)) {
	t.Helper()
	assert.Equal(t, append([]byte("kept"), golden...), value.Append([]byte("kept")))
	got, err := parse(golden)
	require.NoError(t, err)
	assert.Equal(t, value, got)
	for n := range least {
		_, err := parse(golden[:n:n])
		assert.Error(t, err, "%d bytes", n)
	}
}

func TestGoldenHandshake(t *testing.T) {
	pinned(t, codec.Hello{Version: 2, Service: codec.ServiceConn, Resume: true, RecvSize: 65600, Credits: 16, Instance: 0x5152}, goldenHello, 16, codec.ParseHello)
	pinned(t, codec.Refusal{Version: 2, Verdict: codec.Busy, Reason: "full"}, goldenRefusal, 11, codec.ParseRefusal)
	pinned(t, codec.StreamState{Ack: 0x0102030405060708, Limit: 0x1112131415161718, Window: 1 << 20, MaxMessage: 64 << 20, MaxWindow: 128 << 20},
		goldenState, 28, codec.ParseStreamState)
	pinned(t, codec.Commit{
		ID: [16]byte{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}, Generation: 0x2122232425262728, Resume: true, State: []byte{0xaa, 0xbb},
	}, goldenCommit, 32, codec.ParseCommit)
	pinned(t, codec.Confirm{Verdict: codec.Finished, Body: []byte{0xaa, 0xbb}}, goldenConfirm, 8, codec.ParseConfirm)
}

func TestGoldenPaths(t *testing.T) {
	pinned(t, codec.Hello{
		Version: 2, Service: codec.ServiceConn, RecvSize: 65600, Credits: 16, Instance: 0x5152,
		OnTCP: true, From: netip.MustParseAddrPort("192.0.2.1:258"), To: netip.MustParseAddrPort("[2001:db8::2]:772"),
	}, goldenAddresses, len(goldenAddresses), codec.ParseHello)
	pinned(t, codec.Commit{Direct: true, State: []byte{}},
		wire("78707274 43 02 0000 00000000000000000000000000000000 0000000000000000"), 32, codec.ParseCommit)

	pinned(t, codec.Commit{Early: true, Standby: true, State: []byte{}},
		wire("78707274 43 0c 0000 00000000000000000000000000000000 0000000000000000"), 32, codec.ParseCommit)
	for beat, golden := range map[codec.Beat]string{
		{Kind: codec.BeatPing}:  "78707274 50 000000 0000000000000000 00000000",
		{Kind: codec.BeatAck}:   "78707274 52 000000 0000000000000000 00000000",
		{Kind: codec.BeatAlarm}: "78707274 57 000000 0000000000000000 00000000",

		{Kind: codec.BeatPong, Arrived: 0x0102030405060708, Pending: 0x090a0b0c}: "78707274 51 000000 0102030405060708 090a0b0c",
	} {
		assert.Equal(t, wire(golden), beat.Append(nil))
		assert.Equal(t, beat, codec.ParseBeat(wire(golden)))
		assert.Zero(t, codec.ParseBeat(wire(golden)[:19]))
	}
	assert.Zero(t, codec.ParseBeat(goldenCommit))

	moved := codec.Frame{Flags: codec.FrameMoved, Port: 0x0708}
	buf := make([]byte, codec.FrameHeaderSize)
	moved.Put(buf)
	assert.Equal(t, wire("0100 0000 0000 0708"), buf[:8])
}

func TestGoldenFrame(t *testing.T) {
	want := codec.Frame{
		Flags: codec.FrameFIN | codec.FramePing, Grant: 0x0304, RoundTrip: 0x0506 * 16 * time.Microsecond,
		Seq: 0x1112131415161718, Ack: 0x2122232425262728, Limit: 0x3132333435363738,
	}
	buf := wire(strings.Repeat("ff", codec.FrameHeaderSize) + "aabb")
	want.Put(buf)
	assert.Equal(t, goldenFrame, buf)

	var got codec.Frame
	payload, err := got.Parse(goldenFrame)
	require.NoError(t, err)
	assert.Equal(t, want, got)
	assert.Equal(t, []byte{0xaa, 0xbb}, payload)
	_, err = got.Parse(goldenFrame[:codec.FrameHeaderSize-1])
	assert.ErrorIs(t, err, codec.ErrMalformed)
	assert.Zero(t, testing.AllocsPerRun(10, func() { want.Put(buf); _, _ = got.Parse(buf) }))
}

func TestGoldenFragments(t *testing.T) {
	for golden, want := range map[string]struct {
		kind codec.FragmentKind
		n    int
	}{
		"00010203": {codec.FragmentMore, 0x010203}, "40000000": {codec.FragmentLast, 0},
		"7fffffff": {codec.FragmentLast, codec.MaxFragment}, "80000000": {codec.FragmentAbort, 0},
	} {
		header := codec.FragmentHeader(want.kind, want.n)
		assert.Equal(t, wire(golden), header[:])
		kind, n, err := codec.ParseFragmentHeader(header)
		require.NoError(t, err)
		assert.Equal(t, want.kind, kind)
		assert.Equal(t, want.n, n)
	}
	for _, bad := range []string{"80000001", "c0000000"} {
		_, _, err := codec.ParseFragmentHeader([4]byte(wire(bad)))
		assert.ErrorIs(t, err, codec.ErrMalformed)
	}
}

func TestGoldenNumbers(t *testing.T) {
	assert.Equal(t, []codec.Service{1, 2}, []codec.Service{codec.ServiceConn, codec.ServiceRPC})
	assert.Equal(t, []codec.Verdict{0, 1, 2, 3, 4, 5, 6, 7}, []codec.Verdict{
		codec.Accepted, codec.Busy, codec.WrongVersion, codec.WrongService, codec.Unknown, codec.Expired, codec.Finished, codec.Stale,
	})
	assert.Equal(t, []codec.FrameFlags{1, 2, 4, 8, 16, 32, 64, 128}, []codec.FrameFlags{
		codec.FrameMessages, codec.FrameFIN, codec.FrameClosed, codec.FrameClosedSeen, codec.FramePing, codec.FrameRecall, codec.FrameBye,
		codec.FrameReset,
	})
}

func TestHelloWithPaddingOrAnotherVersion(t *testing.T) {
	want, err := codec.ParseHello(goldenHello)
	require.NoError(t, err)
	longer, err := codec.ParseHello(wire("78707274 02 10 01 e1 00010040 0010 5152 00000000 01020304 0000"))
	require.NoError(t, err)
	assert.Equal(t, want, longer)

	for golden, version := range map[string]uint8{"78707274 01 14 01 00 00010040 0010 0000 00000037": 1, "78707274 03": 3} {
		other, err := codec.ParseHello(wire(golden))
		require.NoError(t, err)
		assert.Equal(t, codec.Hello{Version: version}, other)
	}

	for _, bad := range []string{"78707274 02 0f 01 01 00010040 0010 0000", "78707274 02 11 01 01 00010040 0010 0000"} {
		_, err = codec.ParseHello(wire(bad))
		assert.ErrorIs(t, err, codec.ErrMalformed)
	}
	_, err = codec.ParseHello(make([]byte, 56))
	assert.ErrorIs(t, err, codec.ErrNoMagic)
}

func TestLongReasonIsCutToFit(t *testing.T) {
	b := codec.Refusal{Reason: strings.Repeat("€", 100)}.Append(nil)
	assert.LessOrEqual(t, len(b), 148, "the private data of a rejection")
	got, err := codec.ParseRefusal(append(b, 0, 0, 0))
	require.NoError(t, err)
	assert.Len(t, got.Reason, 138)
	assert.True(t, utf8.ValidString(got.Reason))
}

func TestCommitAndConfirmAreToldApart(t *testing.T) {
	_, err := codec.ParseConfirm(goldenCommit)
	assert.ErrorIs(t, err, codec.ErrMalformed)
	_, err = codec.ParseCommit(codec.Confirm{Body: goldenState}.Append(nil))
	assert.ErrorIs(t, err, codec.ErrMalformed)
}
