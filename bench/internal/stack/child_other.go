//go:build !unix

package stack

import (
	"errors"
	"os"
)

// Stdin returns standard input.
func Stdin() (*os.File, error) { return os.Stdin, nil }

// Pause fails: only a Unix has a signal for it.
func (h *Host) Pause() (resume func() error, _ error) {
	return nil, errors.New("pausing a process needs a Unix")
}
