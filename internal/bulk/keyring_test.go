package bulk

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/codec"
)

var (
	exportName = codec.KeyName{Handle: codec.Handle{Token: 1, Serial: 1, Size: 1}}
	offerName  = codec.KeyName{Handle: offerHandle(1, Data, 1)}
)

// answer gives ch a message of the peer's.
func answer(t *testing.T, ch *channel, action codec.KeyAction, name codec.KeyName, id uint32) {
	require.NoError(t, ch.takeAnswerLocked(&codec.KeyMessage{Action: action, KeyName: name, ID: id}))
}

// told returns the actions that ch has queued since the last time.
func told(t *testing.T, ch *channel) (actions []codec.KeyAction) {
	for len(ch.messages) > 0 {
		m, rest, err := codec.ParseKeyMessage(ch.messages)
		require.NoError(t, err)
		actions, ch.messages = append(actions, m.Action), rest
	}
	return actions
}

func TestARecalledKeyIsReturnedAfterItsLastUse(t *testing.T) {
	ch, first, second := &channel{usable: true}, new(transfer), new(transfer)
	k := ch.useLocked(exportName, first)
	require.Same(t, k, ch.useLocked(exportName, second))
	require.Equal(t, []codec.KeyAction{codec.KeyAsk}, told(t, ch))

	answer(t, ch, codec.KeyGive, exportName, 7)
	answer(t, ch, codec.KeyRecall, exportName, 7)
	ch.doneLocked(k, first, true)
	require.Empty(t, told(t, ch), "the key was returned while in use")
	ch.doneLocked(k, second, true)
	require.Equal(t, []codec.KeyAction{codec.KeyReturn}, told(t, ch))
	require.Zero(t, ch.heldKeys)
}

func TestARecallOfAnEarlierKeyLeavesTheNextAlone(t *testing.T) {
	ch, user := &channel{usable: true}, new(transfer)
	k := ch.useLocked(exportName, user)
	answer(t, ch, codec.KeyGive, exportName, 8)
	ch.doneLocked(k, user, true)
	answer(t, ch, codec.KeyRecall, exportName, 7)
	require.Equal(t, []codec.KeyAction{codec.KeyAsk}, told(t, ch))
	require.Same(t, k, ch.useLocked(exportName, user))
}

func TestKeysThatNobodyWantsGoBack(t *testing.T) {
	ch, user := &channel{usable: true}, new(transfer)
	ch.doneLocked(ch.useLocked(offerName, user), user, false)
	answer(t, ch, codec.KeyGive, offerName, 1)
	require.Equal(t, []codec.KeyAction{codec.KeyAsk, codec.KeyReturn}, told(t, ch), "its transfer was given up")

	answer(t, ch, codec.KeyGive, exportName, 2)
	require.Equal(t, []codec.KeyAction{codec.KeyReturn}, told(t, ch), "only an offer's comes unasked")

	for offer := range uint32(MaxKeys + 1) {
		answer(t, ch, codec.KeyGive, codec.KeyName{Handle: offerHandle(offer, Data, 1)}, offer)
	}
	require.Equal(t, []codec.KeyAction{codec.KeyReturn}, told(t, ch), "the ring is full")
	require.Equal(t, MaxKeys, ch.heldKeys)
}
