//go:build race

package soft

import "go.uber.org/atomic"

var raceClock atomic.Uint32

// raceSync tells the race detector that a write to a socket precedes the read of it, as package
// syscall does for the calls that it wraps.
func raceSync() { raceClock.Inc() }
