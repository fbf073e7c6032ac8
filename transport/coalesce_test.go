package transport_test

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"go.uber.org/atomic"

	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs/soft"
	"github.com/goxprt/xprt/verbs/verbstest"
)

func TestStreamedSmallWritesCoalesce(t *testing.T) {
	const roundTrip = 10 * time.Millisecond
	onShapedPath(t, soft.Personality{}, transport.Config{}, func(t *testing.T, s *shapedPath) {
		s.Shape(1e9, roundTrip/2)
		from, to := s.pair()
		time.Sleep(10 * roundTrip)
		var frames atomic.Int32
		s.SetHook(func(c verbstest.Call) error {
			frames.Add(int32(len(c.Sends)))
			return nil
		})
		data, began := noiseBytes(1, 12_000), time.Now()
		for piece := range slices.Chunk(data, 100) {
			write(t, from, piece)
		}
		assert.EqualValues(t, 5, frames.Load(), "a burst leaves at once, and then the frame that sets the cork")
		expect(t, to, data)
		assert.Less(t, time.Since(began), 2*roundTrip, "the rest follows the cork's completion, with no further call")
	})
}
