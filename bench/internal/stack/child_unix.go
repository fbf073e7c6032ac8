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

// Pause stops the process of a Host from [Child], until resume is called.
func (h *Host) Pause() (resume func() error, _ error) {
	return func() error { return h.child.Signal(syscall.SIGCONT) }, h.child.Signal(syscall.SIGSTOP)
}
