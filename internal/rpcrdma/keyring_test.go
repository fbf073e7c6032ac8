package rpcrdma

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/codec"
)

func TestARecalledKeyIsReturnedAfterItsLastUse(t *testing.T) {
	ring := keyring{ch: new(ClientChannel), control: new(control)}
	told, handle := &ring.control.keys, codec.Handle{Serial: 1}
	key := ring.use(handle)
	require.Same(t, key, ring.use(handle))
	require.Equal(t, codec.NoticeAskKey, told.Pop().Kind)
	require.NoError(t, ring.heed(codec.KeyNotice{Kind: codec.NoticeKey, Ticket: key.ticket}))

	require.NoError(t, ring.heed(codec.KeyNotice{Kind: codec.NoticeRecallKey, Ticket: key.ticket}))
	ring.done(key)
	require.Zero(t, told.Len(), "the key was returned while in use")
	ring.done(key)
	require.Equal(t, codec.KeyNotice{Kind: codec.NoticeReturnKey, Ticket: key.ticket}, told.Pop())
	require.NotSame(t, key, ring.use(handle))
}
