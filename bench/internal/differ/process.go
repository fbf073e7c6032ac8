//go:build unix

package differ

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"time"
)

// patience is how long a child may take over what must happen. Only a failing test waits it out.
const patience = 90 * time.Second

// A process is a child, as its parent sees it. Once its play has failed, its methods do nothing.
type process struct {
	play   *play
	role   role
	cmd    *exec.Cmd
	in     io.Writer
	out    *bufio.Reader
	stderr bytes.Buffer
}

func (p *process) start(as part) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	text, err := json.Marshal(as)
	if err != nil {
		return err
	}
	cmd := exec.Command(self, "-test.run=^$")
	// The race detector's second of sleep at exit would let the background finish its work.
	cmd.Env = append(os.Environ(), partVariable+"="+string(text), "GORACE=atexit_sleep_ms=0 halt_on_error=1")
	cmd.Stderr = &p.stderr
	cmd.SysProcAttr = endWithParent()
	if p.in, err = cmd.StdinPipe(); err != nil {
		return err
	}
	out, err := cmd.StdoutPipe()
	if err != nil {
		return err
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	p.cmd, p.out = cmd, bufio.NewReader(out)
	return nil
}

// step runs one thing that must succeed. A child that hangs in it is made to print its goroutines.
func (p *process) step(name command, do func() error) {
	if p.play.err != nil {
		return
	}
	limit := time.AfterFunc(patience, func() {
		_ = p.cmd.Process.Signal(syscall.SIGQUIT)
		_ = p.cmd.Process.Signal(syscall.SIGCONT)
	})
	err := do()
	if !limit.Stop() {
		err = fmt.Errorf("hang: not done after %v", patience)
	}
	if err != nil {
		p.play.err = fmt.Errorf("%s: %s: %w", p.role, name, err)
	}
}

func (p *process) send(c command) error {
	_, err := fmt.Fprintln(p.in, c)
	return err
}

func (p *process) ask(c command) (answer Outcome) {
	p.step(c, func() error {
		if err := p.send(c); err != nil {
			return err
		}
		line, err := p.out.ReadString('\n')
		answer = Outcome(strings.TrimSuffix(line, "\n"))
		return err
	})
	return answer
}

// do is ask for a command that has no outcome of its own.
func (p *process) do(c command) {
	if answer := p.ask(c); answer != done && p.play.err == nil {
		p.play.err = fmt.Errorf("%s: %s: %s", p.role, c, answer)
	}
}

// tell is for a command after which the child may exit before it has answered.
func (p *process) tell(c command) { p.step(c, func() error { return p.send(c) }) }

func (p *process) call() Outcome {
	p.do(beginCall)
	return p.ask(awaitCall)
}

// pause returns once every thread has stopped.
func (p *process) pause() {
	p.step("pause", func() error {
		if err := p.cmd.Process.Signal(syscall.SIGSTOP); err != nil {
			return err
		}
		for {
			var status syscall.WaitStatus
			_, err := syscall.Wait4(p.cmd.Process.Pid, &status, syscall.WUNTRACED, nil)
			switch {
			case errors.Is(err, syscall.EINTR):
			case err == nil && (status.Exited() || status.Signaled()):
				return errors.New("it has ended")
			default:
				return err
			}
		}
	})
}

func (p *process) resume() {
	p.step("resume", func() error { return p.cmd.Process.Signal(syscall.SIGCONT) })
}

// kill returns once the kernel has closed the child's sockets.
func (p *process) kill() { p.step("kill", p.end) }

// end kills the child, and reports one that had failed by itself.
func (p *process) end() error {
	if p.cmd == nil || p.cmd.ProcessState != nil {
		return nil
	}
	_ = p.cmd.Process.Kill() // Wait tells what there is to know
	err := p.cmd.Wait()
	if state := p.cmd.ProcessState; state != nil && state.Sys().(syscall.WaitStatus).Signal() == syscall.SIGKILL {
		return nil
	}
	return err
}

// awaitExit fails the play unless the software's Shutdown or Close returned nil.
func (p *process) awaitExit() { p.step("exit", func() error { return p.cmd.Wait() }) }

func (p *process) stop() {
	p.tell(stop)
	p.awaitExit()
}
