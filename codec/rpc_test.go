package codec_test

import (
	"encoding/hex"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/codec"
)

func rpcHex(s string) []byte {
	b, err := hex.DecodeString(strings.Join(strings.Fields(s), ""))
	if err != nil {
		panic(err)
	}
	return b
}

var rdmaGolden = []struct {
	name   string
	header codec.RDMAHeader
	bytes  string
}{
	{"inline", codec.RDMAHeader{XID: 0xa1, Version: 1, Credits: 64}, "000000a1 00000001 00000040 00000000 00000000 00000000 00000000"},
	{
		"Read chunk",
		codec.RDMAHeader{XID: 0xa2, Version: 1, Credits: 1, Reads: []codec.ReadSegment{
			{Position: 0x2c, Segment: codec.Segment{Handle: 0x101, Length: 0x1001, Offset: 0xfedcba9876543210}},
		}},
		"000000a2 00000001 00000001 00000000  00000001 0000002c 00000101 00001001 fedcba98 76543210 00000000  00000000  00000000",
	},
	{
		"Write chunks",
		codec.RDMAHeader{XID: 0xa3, Version: 1, Credits: 1, Writes: []codec.Chunk{{{Handle: 1, Length: 2, Offset: 3}, {Handle: 4, Length: 5, Offset: 6}}, nil}},
		`000000a3 00000001 00000001 00000000  00000000
		00000001 00000002 00000001 00000002 00000000 00000003 00000004 00000005 00000000 00000006  00000001 00000000  00000000  00000000`,
	},
	{
		"long reply",
		codec.RDMAHeader{XID: 0xa4, Version: 1, Credits: 1, Proc: codec.ProcNoMsg, HasReply: true, Reply: codec.Chunk{{Handle: 7, Length: 8, Offset: 9}}},
		"000000a4 00000001 00000001 00000001  00000000  00000000  00000001 00000001 00000007 00000008 00000000 00000009",
	},
	{
		"ERR_CHUNK", codec.RDMAHeader{XID: 0xa5, Version: 1, Credits: 1, Proc: codec.ProcError, Fault: codec.FaultChunk},
		"000000a5 00000001 00000001 00000004 00000002",
	},
	{
		"ERR_VERS", codec.RDMAHeader{XID: 0xa6, Version: 2, Credits: 1, Proc: codec.ProcError, Fault: codec.FaultVersion, Detail: [2]uint32{1, 1}},
		"000000a6 00000002 00000001 00000004 00000001 00000001 00000001",
	},
}

func TestRDMAHeaderGolden(t *testing.T) {
	for _, g := range rdmaGolden {
		want := rpcHex(g.bytes)
		require.Equal(t, want, g.header.Append(nil), g.name)
		var h codec.RDMAHeader
		body, err := h.Parse(append(slices.Clone(want), "body"...))
		require.NoError(t, err, g.name)
		require.Equal(t, g.header, h, g.name)
		require.Equal(t, "body", string(body), g.name)
		require.Zero(t, testing.AllocsPerRun(10, func() { _, _ = h.Parse(want) }), g.name)
		for n := range want {
			_, err = h.Parse(want[:n])
			require.ErrorIs(t, err, codec.ErrMalformed, "%s, cut to %d", g.name, n)
		}
	}
}

func TestRDMAHeaderRefusesTheAbsurd(t *testing.T) {
	const fixed = "00000001 00000001 00000001 00000000 "
	segment := strings.Repeat("00000000", 4)
	for name, text := range map[string]string{
		"4 billion Write segments": fixed + "00000000 00000001 ffffffff" + segment,
		"4 billion Reply segments": fixed + "00000000 00000000 00000001 ffffffff" + segment,
		"257 Write segments":       fixed + "00000000 00000001 00000101" + strings.Repeat(segment, 258),
		"257 Read segments":        fixed + strings.Repeat("00000001 00000000"+segment, 257) + segment,
		"9 Write chunks":           fixed + "00000000" + strings.Repeat("00000001 00000000", 9) + segment,
		"odd position":             fixed + "00000001 00000002" + segment + segment,
		"RDMA_DONE":                "00000001 00000001 00000001 00000003" + segment,
		"version 2":                "00000001 00000002 00000001 00000000" + segment,
		"two deadlines":            "00000001 00000001 00000001" + strings.Repeat("78700001 00000000 00000001", 2) + segment,
	} {
		var h codec.RDMAHeader
		_, err := h.Parse(rpcHex(text))
		require.ErrorIs(t, err, codec.ErrMalformed, name)
		require.Zero(t, cap(h.Reply), name)
		require.LessOrEqual(t, len(h.Reads), 256, name)
	}
}

var replyGolden = map[string]codec.ReplyHeader{
	"000000b1 00000001 00000000 00000000 00000000 00000000":                   {XID: 0xb1},
	"000000b1 00000001 00000000 00000000 00000000 00000001":                   {XID: 0xb1, Status: codec.ProgramUnavailable},
	"000000b1 00000001 00000000 00000000 00000000 00000002 00000003 00000004": {XID: 0xb1, Status: codec.ProgramMismatch, Low: 3, High: 4},
	"000000b1 00000001 00000000 00000000 00000000 00000003":                   {XID: 0xb1, Status: codec.ProcedureUnavailable},
	"000000b1 00000001 00000000 00000000 00000000 00000004":                   {XID: 0xb1, Status: codec.GarbageArgs},
	"000000b1 00000001 00000000 00000000 00000000 00000005":                   {XID: 0xb1, Status: codec.SystemError},
	"000000b1 00000001 00000001 00000000 00000002 00000002":                   {XID: 0xb1, Status: codec.RPCMismatch, Low: 2, High: 2},
	"000000b1 00000001 00000001 00000001 00000005":                            {XID: 0xb1, Status: codec.AuthFailed, Why: 5},
}

const (
	sysGolden  = "00000000 00000005 616c7068 61000000 000003e8 00000064 00000002 00000004 00000018"
	callGolden = "000000b2 00000000 00000002 000186a3 00000003 00000007 00000001 00000024" + sysGolden + "00000000 00000000"
)

func TestRPCHeadersGolden(t *testing.T) {
	for text, want := range replyGolden {
		require.Equal(t, rpcHex(text), want.Append(nil))
		var h codec.ReplyHeader
		_, err := h.Parse(rpcHex(text))
		require.NoError(t, err)
		require.Equal(t, want, h)
	}
	results, err := new(codec.ReplyHeader).Parse(rpcHex("000000b1 00000001 00000000 00000002 00000001 ff000000 00000000 0000002a"))
	require.NoError(t, err)
	require.Equal(t, rpcHex("0000002a"), results, "a verifier is skipped")
	_, err = new(codec.ReplyHeader).Parse(rpcHex("000000b1 00000001 00000000 00000000 00000000 00000006 00000000 00000000"))
	require.ErrorIs(t, err, codec.ErrMalformed)

	cred := codec.SysCredential{Machine: []byte("alpha"), UID: 1000, GID: 100, Groups: []uint32{4, 24}}
	call := codec.CallHeader{XID: 0xb2, RPCVersion: 2, Program: 100003, Version: 3, Procedure: 7, Flavor: codec.AuthSys, Credential: cred.Append(nil)}
	require.Equal(t, rpcHex(callGolden), call.Append(nil))
	var gotCall codec.CallHeader
	var gotCred codec.SysCredential
	_, err = gotCall.Parse(rpcHex(callGolden))
	require.NoError(t, err)
	require.NoError(t, gotCred.Parse(gotCall.Credential))
	require.Equal(t, call, gotCall)
	require.Equal(t, cred, gotCred)
}

func TestRPCExtensionGolden(t *testing.T) {
	block := codec.InlineSizes{Send: 4096, Recv: 256 << 10}.Encode()
	require.Equal(t, rpcHex("f6ab0e18 010003ff"), block[:])
	require.Equal(t, codec.InlineSizes{Send: 2048, Recv: 4096}, codec.ParseInlineSizes(rpcHex("0000 f6ab0e18 01010103 00")))
	require.Equal(t, codec.InlineSizes{Send: 1024, Recv: 1024}, codec.ParseInlineSizes(rpcHex("f6ab0e18 02010303")))
}

func FuzzRDMAHeader(f *testing.F) {
	for _, g := range rdmaGolden {
		f.Add(rpcHex(g.bytes))
	}
	f.Fuzz(func(t *testing.T, msg []byte) {
		var h, again codec.RDMAHeader
		body, err := h.Parse(msg)
		segments := len(h.Reads) + len(h.Reply)
		for _, c := range h.Writes {
			segments += len(c)
		}
		require.LessOrEqual(t, segments, min(256, len(msg)/16))
		if err != nil {
			require.ErrorIs(t, err, codec.ErrMalformed)
			return
		}
		encoded := h.Append(nil)
		require.Len(t, encoded, len(msg)-len(body))
		if h.Proc <= codec.ProcNoMsg {
			require.Len(t, encoded, h.Size())
		}
		_, err = again.Parse(encoded)
		require.NoError(t, err)
		require.Equal(t, h, again)
	})
}

func FuzzRPCHeaders(f *testing.F) {
	f.Add(rpcHex(callGolden))
	f.Add(rpcHex(sysGolden))
	for text := range replyGolden {
		f.Add(rpcHex(text))
	}
	f.Fuzz(func(t *testing.T, msg []byte) {
		parsed := func(err error) bool {
			if err != nil {
				require.ErrorIs(t, err, codec.ErrMalformed)
			}
			return err == nil
		}
		var call, call2 codec.CallHeader
		if _, err := call.Parse(msg); parsed(err) {
			_, err = call2.Parse(call.Append(nil))
			require.NoError(t, err)
			require.Equal(t, call, call2)
		}
		var reply, reply2 codec.ReplyHeader
		if _, err := reply.Parse(msg); parsed(err) {
			_, err = reply2.Parse(reply.Append(nil))
			require.NoError(t, err)
			require.Equal(t, reply, reply2)
		}
		var cred, cred2 codec.SysCredential
		if parsed(cred.Parse(msg)) {
			require.NoError(t, cred2.Parse(cred.Append(nil)))
			require.Equal(t, cred, cred2)
		}
		if data, rest, err := codec.ParseOpaque(msg); parsed(err) {
			require.Len(t, codec.AppendOpaque(nil, data), len(msg)-len(rest))
		}
		sizes := codec.ParseInlineSizes(msg)
		block := sizes.Encode()
		require.Equal(t, sizes, codec.ParseInlineSizes(block[:]))
	})
}
