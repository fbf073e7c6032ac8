//go:build unix

package stack

import "syscall"

// Pause stops the process of a Host from [Child], until resume is called.
func (h *Host) Pause() (resume func() error, _ error) {
	return func() error { return h.child.Signal(syscall.SIGCONT) }, h.child.Signal(syscall.SIGSTOP)
}
