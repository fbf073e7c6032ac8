package sim

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime/debug"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

// Plans are played in other processes: a run sets GOMAXPROCS and counts goroutines, and one that fails leaves its
// cluster behind, or crashes, or hangs.

const (
	playerVariable = "XPRT_SIM_PLAYER"
	// hangTime is the real time after which a run is taken to be stuck at one instant of virtual time.
	hangTime = 2 * time.Minute
)

// TestPlayer is the other process. It reads plans, and answers each with its failure or with null.
func TestPlayer(t *testing.T) {
	mode := os.Getenv(playerVariable)
	if mode == "" {
		t.Skip("the other tests start this one")
	}
	var trace func(string)
	if mode == "trace" {
		trace = func(line string) { fmt.Fprintln(os.Stderr, line) }
	}
	debug.SetGCPercent(400)
	playing := make(chan bool)
	go watch(playing)
	// One bubble serves all plans, since xprt pools objects that have channels.
	synctest.Test(t, func(t *testing.T) {
		time.Sleep(200 * 365 * 24 * time.Hour) // a bubble starts in 2000, and xprt counts from the process's start
		plans, answers := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
		for plan := new(Plan); plans.Decode(plan) == nil; plan = new(Plan) {
			playing <- true
			failure := Play(*plan, trace)
			playing <- false
			require.NoError(t, answers.Encode(failure))
			if failure != nil {
				os.Exit(1)
			}
		}
	})
}

// watch ends a player that hangs. It is outside the bubble, so its clock is real.
func watch(playing <-chan bool) {
	for <-playing {
		select {
		case <-playing:
		case <-time.After(hangTime):
			fmt.Fprint(os.Stderr, "virtual time stands still, for one of these goroutines:\n\n")
			for _, stack := range bubbleStacks() {
				if !strings.Contains(stack, "(durable)") {
					fmt.Fprint(os.Stderr, stack, "\n\n")
				}
			}
			os.Exit(1)
		}
	}
}

// A player plays plans in a child process, one at a time.
type player struct {
	t       *testing.T
	trace   bool
	process *exec.Cmd // nil until it is needed
	plans   io.WriteCloser
	answers *json.Decoder
	stderr  bytes.Buffer
}

func (p *player) play(plan Plan) (failure *Failure) {
	if p.process == nil {
		if err := p.start(); err != nil {
			return &Failure{Crashed, err.Error()}
		}
	}
	_, _ = fmt.Fprintln(p.plans, plan) // if the process has gone, so has its answer
	err := p.answers.Decode(&failure)
	if err == nil && failure == nil {
		return nil
	}
	p.stop()
	if err != nil {
		return &Failure{Crashed, fmt.Sprintf("%v\n%.20000s", err, p.stderr.String())}
	}
	return failure
}

func (p *player) start() error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	process := exec.CommandContext(p.t.Context(), self, "-test.run=^TestPlayer$")
	process.Env = append(os.Environ(), playerVariable+"=quiet", "GORACE=halt_on_error=1 atexit_sleep_ms=0")
	p.stderr.Reset()
	if process.Stderr = &p.stderr; p.trace {
		process.Env, process.Stderr = append(process.Env, playerVariable+"=trace"), os.Stdout
	}
	if p.plans, err = process.StdinPipe(); err != nil {
		return err
	}
	answers, err := process.StdoutPipe()
	if err != nil {
		return err
	}
	if err := process.Start(); err != nil {
		return err
	}
	p.process, p.answers = process, json.NewDecoder(answers)
	return nil
}

func (p *player) stop() {
	if p.process != nil {
		_ = p.plans.Close()
		_ = p.process.Wait() // the answer has said how it went
		p.process = nil
	}
}
