package bulk

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/codec"
)

// Else a peer could keep a reply for ever, by saying that it is still reading.
func TestReportsCountOnlyUpToTheOffersSize(t *testing.T) {
	reports := 0
	x := &Export{Handle: offerHandle(1, Data, 3*maxRequest+1), moved: func(n int) { reports++; require.Zero(t, n) }}
	ch := &channel{issuer: issuer{issued: map[uint32]*issuedKey{7: {state: held, export: x, name: codec.KeyName{Handle: x.Handle}}}}}
	ch.takeProgressLocked(&codec.KeyMessage{ID: 8})
	require.Zero(t, ch.pulledAt)
	for range 10 {
		ch.takeProgressLocked(&codec.KeyMessage{ID: 7})
	}
	require.Equal(t, 3, reports)
	require.NotZero(t, ch.pulledAt)
}
