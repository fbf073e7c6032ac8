//go:build !unix

package child

import (
	"errors"
	"syscall"
)

var errNoSignals = errors.New("pausing a process needs a Unix")

func endWithParent() *syscall.SysProcAttr { return nil }

// Pause fails: only a Unix has a signal for it.
func (*Process) Pause() error { return errNoSignals }

// Resume fails: only a Unix has a signal for it.
func (*Process) Resume() error { return errNoSignals }
