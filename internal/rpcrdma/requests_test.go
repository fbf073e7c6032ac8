package rpcrdma

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/verbs"
)

func TestNoRequestIsOverOneGiB(t *testing.T) {
	const gib = 1 << 30
	buf, err := mem.Map(gib + 44) // never touched, so it takes no memory
	require.NoError(t, err)
	defer func() { require.NoError(t, mem.Unmap(buf)) }()
	segment := codec.Segment{Handle: 7, Offset: 1000}

	require.Equal(t, 1, len(appendRequests(nil, verbs.OpRead, buf[:gib], 3, segment)))
	wrs := appendRequests(nil, verbs.OpWrite, buf, 3, segment)
	require.Equal(t, 2, len(wrs))
	require.Equal(t, gib, len(wrs[0].Buf))
	require.EqualValues(t, 1000, wrs[0].RemoteAddr)
	require.Same(t, &buf[gib], &wrs[1].Buf[0])
	require.Equal(t, verbs.SendWR{Op: verbs.OpWrite, Buf: buf[gib:], LKey: 3, RKey: 7, RemoteAddr: 1000 + gib}, wrs[1])
}
