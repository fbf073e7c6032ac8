//go:build unix

package stack

import (
	"os"
	"syscall"
)

// Stdin returns standard input, set to wait in Go's poller. In Go 1.26 a blocking read that begins just
// as the world stops, as it does for each [Spent], can hold up the whole process for a minute.
func Stdin() (*os.File, error) {
	if err := syscall.SetNonblock(syscall.Stdin, true); err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(syscall.Stdin), "standard input"), nil
}
