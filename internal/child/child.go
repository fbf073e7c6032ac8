// Package child runs a second copy of this program, for tests and benchmarks that pause or kill one end.
package child

import (
	"io"
	"os"
	"os/exec"
)

// A Process is a child. Writes go to its standard input, which Close ends, and reads come from its standard output.
type Process struct {
	io.Reader
	io.WriteCloser

	cmd *exec.Cmd
}

// Start runs this program with args, and with env added to its environment. On a Unix it does not outlive its parent.
func Start(args, env []string, stderr io.Writer) (*Process, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	cmd := exec.Command(self, args...)
	cmd.Env, cmd.Stderr, cmd.SysProcAttr = append(os.Environ(), env...), stderr, endWithParent()
	in, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	out, err := cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	return &Process{out, in, cmd}, nil
}

// Kill does not wait. It may be called during Wait.
func (p *Process) Kill() error { return p.cmd.Process.Kill() }

// Wait returns once the child has ended, and the kernel has closed its sockets.
func (p *Process) Wait() error { return p.cmd.Wait() }

// State is nil until Wait has returned.
func (p *Process) State() *os.ProcessState { return p.cmd.ProcessState }
