package rpc

import "time"

// origin is what stopwatches count from: time.Since reads one clock, where time.Now reads two.
var origin = time.Now()

// A stopwatch times handlers. Of those that run back to back, one's end is the next one's start,
// which halves the readings of the clock. The work between two counts for the second: at worst that
// keeps the CQ armed for a while.
type stopwatch struct{ mark time.Duration } // 0 while it is stopped

func (s *stopwatch) start() {
	if s.mark == 0 {
		s.mark = time.Since(origin)
	}
}

func (s *stopwatch) stop() { s.mark = 0 }

// lap returns the time since the start or the last lap.
func (s *stopwatch) lap() time.Duration {
	last := s.mark
	s.mark = time.Since(origin)
	return s.mark - last
}
