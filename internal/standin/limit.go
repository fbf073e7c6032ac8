package standin

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"
)

const limitVariable = profileVariable + "_LIMIT"

// linkLimit builds limit/limit.c on the stand-in.
func (l Library) linkLimit(headers string) error {
	return cc("-O2", "-pthread", "-I", headers, "-o", l.limit(), filepath.Join(l.dir, "limit", "limit.c"),
		filepath.Join(l.dir, current.name, libraryName))
}

func (l Library) limit() string { return filepath.Join(l.dir, "limit", "limit") }

// Limit runs a case of limit/limit.c, a C program that does the least work that any library could. It
// returns the nanoseconds and the CPU nanoseconds of one operation. This process must be on the
// [Ideal] profile.
func Limit(name string, length time.Duration) (nanos, cpuNanos float64, err error) {
	program := os.Getenv(limitVariable)
	if program == "" {
		return 0, 0, errors.New("this process is not on the stand-in; start it with go run ./internal/standin/run")
	}
	out, err := output(program, name, fmt.Sprint(length.Milliseconds()))
	if err != nil {
		return 0, 0, err
	}
	if _, err := fmt.Sscan(out, &nanos, &cpuNanos); err != nil {
		return 0, 0, fmt.Errorf("%s printed %q: %w", program, out, err)
	}
	return nanos, cpuNanos, nil
}
