package codec_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/codec"
)

// A change to any of these bytes needs a new CallsVersion.
var (
	goldenGreeting   = wire("00000200 04000000 00000007 78700002 00002710 00020000 01020000000000000000000000000000")
	goldenPrefix     = wire("00000003 aabbcc00 0001 0001 0001 6b 76 03 000000")
	goldenCallFrames = map[string]codec.CallFrame{
		"01 3e 07 00 01020304 00010000 00000011 00002122 00313233 41424344 51525354 61626364 81828384 7172737475767778": {
			Kind: codec.KindCall, Level: 7, ID: 0x01020304, Length: 0x10000, Prefix: 0x11, Size: 0x2122, Data: 0x313233,
			Flags:   codec.FlagEager | codec.FlagEagerArgs | codec.FlagHasData | codec.FlagTakesData | codec.FlagStream,
			Program: 0x41424344, Version: 0x51525354, Procedure: 0x61626364, Offer: 0x81828384, Timeout: 0x7172737475767778,
		},
		"02 01 00 10 00000001 00000002 00000003 00000004 00000005 00000006 00000007": {
			Kind: codec.KindReply, Flags: codec.FlagCallee, ID: 1, Length: 2, Size: 3, Data: 4, Offer: 7,
			Status: codec.Status{Code: codec.StatusService, A: 5, B: 6},
		},
		"03 02 00 00 00000001 00000002 00000003 00000004": {Kind: codec.KindMessage, Flags: codec.FlagEager, ID: 1, Length: 2, Size: 3, Offer: 4},
		"04 00 00 00 00000001 00000002":                   {Kind: codec.KindPiece, ID: 1, Length: 2},
		"05 00 00 00 00000001 00000000 00000002 40100000": {Kind: codec.KindGrant, ID: 1, Size: 2, Count: codec.MaxCount},
		"06 01 00 00 00000001 00000000":                   {Kind: codec.KindFetched, Flags: codec.FlagCallee, ID: 1},
		"07 40 00 00 00000001 00000000":                   {Kind: codec.KindCancel, Flags: codec.FlagExpired, ID: 1},
		"08 00 00 00 00000001 00000000":                   {Kind: codec.KindCloseSend, ID: 1},
		"09 00 00 00 00000001 00000000 00000002":          {Kind: codec.KindConsumed, ID: 1, Count: 2},
		"0a 00 00 00 00000000 00000000 00000002":          {Kind: codec.KindAllow, Count: 2},
		"0b 00 00 00 00000000 00000000 00000002":          {Kind: codec.KindRecall, Count: 2},
		"0c 00 00 00 00000000 00000000 00000002":          {Kind: codec.KindReturn, Count: 2},
		"0d 00 00 00 00000000 00000000":                   {Kind: codec.KindGoAway},
		"0e 00 00 00 00000000 00000000":                   {Kind: codec.KindLastCall},
		"0f 01 00 00 00000001 00000000":                   {Kind: codec.KindPulled, Flags: codec.FlagCallee, ID: 1},
	}
)

func TestGoldenGreeting(t *testing.T) {
	pinned(t, codec.Greeting{
		Credits: 512, MaxPayload: 64 << 20, Flags: codec.GreetingClosing | codec.GreetingScreens | codec.GreetingServes,
		Version: codec.CallsVersion, Streams: 10000, Allowance: 128 << 10, Secret: codec.Secret{1, 2},
	}, goldenGreeting, len(goldenGreeting), codec.ParseGreeting)

	other, err := codec.ParseGreeting(wire("00000000 00000000 00000000 78700001"))
	require.NoError(t, err)
	require.EqualValues(t, 0x78700001, other.Version)

	for _, bad := range []codec.Greeting{{MaxPayload: 1}, {Credits: 1}, {Credits: 1, MaxPayload: 1, Allowance: codec.MaxCount + 1}} {
		bad.Version = codec.CallsVersion
		_, err := codec.ParseGreeting(bad.Append(nil))
		require.ErrorIs(t, err, codec.ErrMalformed)
	}
}

func TestGoldenCallFrames(t *testing.T) {
	for text, want := range goldenCallFrames {
		golden := wire(text)
		require.Equal(t, append([]byte("kept"), golden...), want.Append([]byte("kept")))
		require.Equal(t, len(golden), want.Kind.HeaderSize())
		for have := range len(golden) + 2 {
			got := codec.CallFrame{Count: 99, Size: 99}
			n, err := got.Parse(append(golden, 0xff)[:have:have])
			require.NoError(t, err)
			if have < len(golden) {
				require.Zero(t, n)
				continue
			}
			require.Equal(t, len(golden), n)
			require.Equal(t, want, got)
		}
	}
	require.Equal(t, []codec.ReplyStatus{16, 17, 18, 19, 20, 21, 22}, []codec.ReplyStatus{
		codec.StatusService, codec.StatusCancelled, codec.StatusExpired, codec.StatusNestedDeadline,
		codec.StatusTooLarge, codec.StatusRefused, codec.StatusWentAway,
	})
}

func TestCallFramesOutOfRangeAreRefused(t *testing.T) {
	for _, bad := range []codec.CallFrame{
		{}, {Kind: codec.KindPulled + 1}, {Kind: codec.KindPiece, Length: codec.MaxPiece + 1}, {Kind: codec.KindGrant, Length: 1},
		{Kind: codec.KindCall, Prefix: codec.MaxPrefix + 1}, {Kind: codec.KindReply, Size: 1 << 31, Data: 1 << 31},
		{Kind: codec.KindMessage, Size: codec.MaxCount + 1}, {Kind: codec.KindAllow, Count: codec.MaxCount + 1},
	} {
		_, err := new(codec.CallFrame).Parse(bad.Append(nil))
		require.ErrorIs(t, err, codec.ErrMalformed, "%+v", bad)
	}
}

func TestGoldenPrefix(t *testing.T) {
	require.Empty(t, codec.AppendPrefix(nil, nil, map[string]string{}))
	require.Equal(t, goldenPrefix, codec.AppendPrefix(nil, wire("aabbcc"), map[string]string{"k": "v"}))
	credential, metadata, err := codec.ParsePrefix(goldenPrefix)
	require.NoError(t, err)
	require.Equal(t, wire("aabbcc"), credential)
	require.Equal(t, map[string]string{"k": "v"}, metadata)

	for _, bad := range [][]byte{
		goldenPrefix[:6], goldenPrefix[:8], wire("00000000 0000"), wire("00000000 0000 04 00000000"), wire("00000000 0000 02 00"),
		wire("00000000 0001 0001 0001 6b"), wire("00000000 0002 00000000 00000000 00"),
		codec.AppendPrefix(nil, nil, map[string]string{"k": string(make([]byte, codec.MaxMetadata))}),
	} {
		_, _, err = codec.ParsePrefix(bad)
		require.ErrorIs(t, err, codec.ErrMalformed, "%x", bad)
	}
}

func FuzzGreeting(f *testing.F) { fuzzDecoder(f, goldenGreeting, codec.ParseGreeting) }

func FuzzCallFrame(f *testing.F) {
	for text := range goldenCallFrames {
		f.Add(wire(text))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		var frame codec.CallFrame
		switch n, err := frame.Parse(slices.Clip(b)); {
		case err != nil:
			require.ErrorIs(t, err, codec.ErrMalformed)
		case n == 0:
			require.Less(t, len(b), codec.MaxCallFrame)
		default:
			require.Equal(t, b[:n], frame.Append(nil))
			require.LessOrEqual(t, frame.Length, uint32(codec.MaxPiece))
			require.LessOrEqual(t, uint64(frame.Size)+uint64(frame.Data), uint64(codec.MaxCount))
		}
	})
}

func FuzzPrefix(f *testing.F) {
	f.Add(goldenPrefix)
	f.Add(codec.AppendPrefix(nil, nil, map[string]string{"": "a", "b": ""}))
	f.Fuzz(func(t *testing.T, b []byte) {
		credential, metadata, err := codec.ParsePrefix(slices.Clip(b))
		if err != nil {
			require.ErrorIs(t, err, codec.ErrMalformed)
			return
		}
		again := codec.AppendPrefix(nil, credential, metadata)
		require.LessOrEqual(t, len(again)-len(credential), codec.MaxPrefix)
		require.Zero(t, len(again)%4)
		sameCredential, sameMetadata, err := codec.ParsePrefix(again)
		require.NoError(t, err)
		require.Equal(t, string(credential), string(sameCredential))
		require.Equal(t, metadata, sameMetadata)
	})
}

var goldenKeyMessage = wire("02 05 01 00 01020304 1112131415161718 2122232425262728 b132333435363738 41424344 51525354 6162636465666768")

func parseKeyMessage(b []byte) (*codec.KeyMessage, error) {
	m, _, err := codec.ParseKeyMessage(b)
	return &m, err
}

func TestGoldenKeyMessage(t *testing.T) {
	handle := codec.Handle{Token: 0x1112131415161718, Serial: 0x2122232425262728, Size: 0x3132333435363738, Writable: true}
	pinned(t, &codec.KeyMessage{
		Action: codec.KeyGive, Status: codec.ExportNoKey, Used: true, ID: 0x01020304,
		KeyName: codec.KeyName{Handle: handle, Segment: 0x41424344}, RKey: 0x51525354, Addr: 0x6162636465666768,
	}, goldenKeyMessage, codec.KeyMessageSize, parseKeyMessage)
	require.Equal(t, []codec.KeyAction{1, 2, 3, 4, 5, 6}, []codec.KeyAction{
		codec.KeyAsk, codec.KeyGive, codec.KeyDeny, codec.KeyRecall, codec.KeyReturn, codec.KeyProgress,
	})
	for _, unknown := range []codec.KeyAction{0, codec.KeyProgress + 1} {
		_, err := parseKeyMessage((&codec.KeyMessage{Action: unknown}).Append(nil))
		require.ErrorIs(t, err, codec.ErrMalformed)
	}
}

func FuzzKeyMessage(f *testing.F) { fuzzDecoder(f, goldenKeyMessage, parseKeyMessage) }
