package transport_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/internal/rawconn"
	"github.com/goxprt/xprt/transport"
)

// A script is a [rawconn.Composer] of fixed bytes.
type script struct {
	rest   []byte
	during func() // runs in the first Fill, if it is not nil
}

func (s *script) Fill(p []byte) int {
	if during := s.during; during != nil {
		s.during = nil
		during()
	}
	n := copy(p, s.rest)
	s.rest = s.rest[n:]
	return n
}

func TestComposedBytesArriveInOrder(t *testing.T) {
	for name, c := range map[string]struct {
		sharing    transport.Sharing
		size, most int
		linkEnds   bool
		lent       bool
	}{
		"one frame":               {sharing: transport.ShareNever, size: 40_000, most: 50_000, lent: true},
		"several frames":          {sharing: transport.ShareAlways, size: 40_000, most: 50_000, lent: true},
		"more than is allowed":    {sharing: transport.ShareAlways, size: 40_000, most: 20_000, lent: true},
		"too few for a buffer":    {sharing: transport.ShareNever, size: 100, most: 50_000},
		"the link ends meanwhile": {sharing: transport.ShareNever, size: 40_000, most: 50_000, linkEnds: true},
	} {
		t.Run(name, func(t *testing.T) {
			inVirtualTime(t, c.sharing, func(t *testing.T, client, server *transport.Conn) {
				data := noiseBytes(1, c.size)
				from := &script{rest: data}
				if c.linkEnds {
					from.during = func() {
						client.Reconnect()
						time.Sleep(100 * time.Millisecond)
					}
				}
				write(t, client, []byte("before"))
				require.Equal(t, min(c.size, c.most), rawconn.Of(client).Compose(from, c.most))
				lent, _ := client.Queued()
				require.Equal(t, c.lent, lent > 0, "whether the bytes stay in the link's buffer")
				require.NoError(t, rawconn.Of(client).Send(from.rest))
				synctest.Wait()
				expect(t, server, append([]byte("before"), data...))
				assert.EqualValues(t, len("before")+c.size, client.Stats().BytesSent)
			})
		})
	}
}

func TestSendFailsIfTheStreamEndedWhileBytesWereComposed(t *testing.T) {
	inVirtualTime(t, transport.ShareNever, func(t *testing.T, client, server *transport.Conn) {
		from := &script{rest: noiseBytes(1, 40_000), during: func() { _ = client.CloseWrite() }}
		rawconn.Of(client).Compose(from, 50_000)
		require.Error(t, rawconn.Of(client).Send(nil))
		expectEOF(t, server)
	})
}
