package transport_test

import (
	"errors"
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

func TestAStreamWithOnlySmallBuffersIsNotHeldBack(t *testing.T) {
	const roundTrip = 10 * time.Millisecond
	onShapedPath(t, soft.Personality{}, transport.Config{}, func(t *testing.T, s *shapedPath) {
		s.Shape(1e9, roundTrip/2)
		hogs := make([]*transport.Conn, 20) // more than the large send buffers that dialers start with
		from, to := s.pair()
		for i := range hogs {
			hogs[i], _ = s.pair()
		}
		time.Sleep(10 * roundTrip)
		s.SetHook(func(c verbstest.Call) error {
			if c.Name == "PD.Register" {
				return errors.New("no more memory can be pinned")
			}
			return nil
		})
		data, began := noiseBytes(1, 5000), time.Now()
		for _, hog := range hogs {
			write(t, hog, data)
		}
		write(t, from, data)
		expect(t, to, data)
		assert.Less(t, time.Since(began), roundTrip, "all its frames leave together")
	})
}
