// Package leak finds the goroutines that a test has left behind.
package leak

import "go.uber.org/goleak"

// ofTesting are functions in the goroutines of tests, benchmarks, fuzz workers and profiles.
var ofTesting = []string{
	"testing.(*M).Run", "testing.tRunner", "testing.fRunner", "testing.(*B).runN", "testing/synctest.testingSynctestTest",
	"internal/fuzz.RunFuzzWorker", "internal/fuzz.(*workerServer).fuzz", "internal/fuzz.(*contextReader).Read.func1",
	"os/signal.NotifyContext.func1", "runtime/pprof.profileWriter",
}

// Goroutines returns an error with the stacks of all goroutines but those of package testing and those
// that an option ignores. It gives them less than half a second to end, so call it in a loop.
func Goroutines(options ...goleak.Option) error {
	for _, name := range ofTesting {
		options = append(options, goleak.IgnoreAnyFunction(name))
	}
	return goleak.Find(options...)
}
