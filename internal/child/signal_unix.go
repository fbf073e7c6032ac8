//go:build unix

package child

import (
	"errors"
	"syscall"
)

// Pause returns once every thread has stopped.
func (p *Process) Pause() error {
	if err := p.cmd.Process.Signal(syscall.SIGSTOP); err != nil {
		return err
	}
	for {
		var status syscall.WaitStatus
		_, err := syscall.Wait4(p.cmd.Process.Pid, &status, syscall.WUNTRACED, nil)
		switch {
		case errors.Is(err, syscall.EINTR):
		case err == nil && (status.Exited() || status.Signaled()):
			return errors.New("the process has ended")
		default:
			return err
		}
	}
}

// Resume ends a pause.
func (p *Process) Resume() error { return p.cmd.Process.Signal(syscall.SIGCONT) }

// Quit makes the child print its goroutines and exit, even if it is paused.
func (p *Process) Quit() error { return errors.Join(p.cmd.Process.Signal(syscall.SIGQUIT), p.Resume()) }
