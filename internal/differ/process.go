//go:build unix

package differ

import (
	"bufio"
	"bytes"
	"encoding/json"
	"fmt"
	"strings"
	"syscall"
	"time"

	"github.com/goxprt/xprt/internal/child"
)

// hangTimeout is how long a child may take over what must happen. Only a failing test waits it out.
const hangTimeout = 90 * time.Second

// A process is a child, as its parent sees it. Once its play has failed, its methods do nothing.
type process struct {
	play   *play
	role   role
	child  *child.Process
	out    *bufio.Reader
	stderr bytes.Buffer
}

func (p *process) start(as childConfig) error {
	text, err := json.Marshal(as)
	if err != nil {
		return err
	}
	// The race detector's second of sleep at exit would let the background finish its work.
	env := []string{configVariable + "=" + string(text), "GORACE=atexit_sleep_ms=0 halt_on_error=1"}
	p.child, err = child.Start([]string{"-test.run=^$"}, env, &p.stderr)
	p.out = bufio.NewReader(p.child)
	return err
}

// step runs one thing that must succeed. A child that hangs in it is made to print its goroutines.
func (p *process) step(name command, do func() error) {
	if p.play.err != nil {
		return
	}
	limit := time.AfterFunc(hangTimeout, func() { _ = p.child.Quit() })
	err := do()
	if !limit.Stop() {
		err = fmt.Errorf("hang: not done after %v", hangTimeout)
	}
	if err != nil {
		p.play.err = fmt.Errorf("%s: %s: %w", p.role, name, err)
	}
}

func (p *process) send(c command) error {
	_, err := fmt.Fprintln(p.child, c)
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
func (p *process) pause()  { p.step("pause", p.child.Pause) }
func (p *process) resume() { p.step("resume", p.child.Resume) }

// kill returns once the kernel has closed the child's sockets.
func (p *process) kill() { p.step("kill", p.end) }

// end kills the child, and reports one that had failed by itself.
func (p *process) end() error {
	if p.child == nil || p.child.State() != nil {
		return nil
	}
	_ = p.child.Kill() // Wait tells what there is to know
	err := p.child.Wait()
	if state := p.child.State(); state != nil && state.Sys().(syscall.WaitStatus).Signal() == syscall.SIGKILL {
		return nil
	}
	return err
}

// awaitExit fails the play unless the software's Shutdown or Close returned nil.
func (p *process) awaitExit() { p.step("exit", p.child.Wait) }

func (p *process) stop() {
	p.tell(stop)
	p.awaitExit()
}
