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

func TestStreamedSmallWritesGatherIntoWholeFrames(t *testing.T) {
	const roundTrip = 10 * time.Millisecond
	onShapedPath(t, soft.Personality{}, transport.Config{}, func(t *testing.T, s *shapedPath) {
		s.Shape(1e9, roundTrip/2)
		from, to := s.pair()
		time.Sleep(10 * roundTrip)
		var whole atomic.Int32
		s.SetHook(func(c verbstest.Call) error {
			for _, wr := range c.Sends {
				if len(wr.Buf) > 64<<10 {
					whole.Inc()
				}
			}
			return nil
		})
		data, began := noiseBytes(1, 4*64<<10+20_000), time.Now()
		for piece := range slices.Chunk(data, 1000) {
			write(t, from, piece)
		}
		assert.EqualValues(t, 4, whole.Load(), "whole frames")
		expect(t, to, data)
		assert.Less(t, time.Since(began), 2*roundTrip, "the rest follows the cork's completion, with no further call")
	})
}
