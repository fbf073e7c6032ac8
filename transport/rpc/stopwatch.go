package rpc

import (
	"time"

	"github.com/goxprt/xprt/internal/link"
)

// A stopwatch times handlers. Of those that run back to back, one's end is the next one's start,
// which halves the readings of the clock. The work between two counts for the second: at worst that
// keeps the CQ armed for a while.
type stopwatch struct{ mark time.Duration } // 0 while it is stopped

func (s *stopwatch) start() {
	if s.mark == 0 {
		s.mark = link.Now()
	}
}

func (s *stopwatch) stop() { s.mark = 0 }

// lap returns the time since the start or the last lap.
func (s *stopwatch) lap() time.Duration {
	last := s.mark
	s.mark = link.Now()
	return s.mark - last
}
