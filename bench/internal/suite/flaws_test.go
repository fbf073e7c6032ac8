package suite

import (
	"context"
	"io"
	"os"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"

	"github.com/goxprt/xprt/bench/internal/stack"
	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/soft"
	"github.com/goxprt/xprt/verbs/verbstest"
)

// A flaw takes the place of the first call after a break.
type flaw func(c stack.Client, request, buf []byte) ([]byte, error)

type flawedClient struct {
	stack.Client
	flaw  flaw
	armed atomic.Bool
}

func (c *flawedClient) Break() {
	c.Client.Break()
	c.armed.Store(true)
}

func (c *flawedClient) Call(request, buf []byte) ([]byte, error) {
	if c.armed.Swap(false) {
		return c.flaw(c.Client, request, buf)
	}
	return c.Client.Call(request, buf)
}

func flawed(f flaw) stack.Stack {
	s := stack.Conn()
	s.Name, s.Dial = "flawed", func(ctx context.Context, url string, spec stack.Spec, path *stack.Path) (stack.Client, error) {
		c, err := stack.Conn().Dial(ctx, url, spec, path)
		return &flawedClient{Client: c, flaw: f}, err
	}
	return s
}

func TestStormCatchesPlantedFlaws(t *testing.T) {
	release := make(chan struct{})
	defer close(release)
	flaws := map[string]flaw{
		"1 requests lost": func(_ stack.Client, request, _ []byte) ([]byte, error) { return request, nil },
		"1 requests repeated": func(c stack.Client, request, buf []byte) ([]byte, error) {
			_, _ = c.Call(request, buf)
			return c.Call(request, buf)
		},
		"1 replies corrupted": func(c stack.Client, request, buf []byte) ([]byte, error) {
			reply, err := c.Call(request, buf)
			reply[40]++
			return reply, err
		},
		"1 calls failed": func(stack.Client, []byte, []byte) ([]byte, error) { return nil, io.ErrUnexpectedEOF },
		"hang: 1 clients": func(c stack.Client, request, buf []byte) ([]byte, error) {
			return c.Call(request[1:], buf) // the server waits for the last byte
		},
		"leaked goroutines": func(c stack.Client, request, buf []byte) ([]byte, error) {
			go func() { <-release }()
			return c.Call(request, buf)
		},
	}
	if runtime.GOOS == "linux" {
		flaws["leaked descriptors"] = func(c stack.Client, request, buf []byte) ([]byte, error) {
			f, _ := os.Open(os.DevNull)
			t.Cleanup(func() { _ = f.Close() })
			return c.Call(request, buf)
		}
	}
	for want, f := range flaws {
		status, _, errs := execute("storm -addr mem://flawed -stacks flawed -conns 1 -traffic 0 -patience 2s", flawed(f))
		require.Equal(t, 1, status, want)
		require.Contains(t, errs, want)
	}
}

func TestSoakCatchesPlantedFlaws(t *testing.T) {
	probe := func(msg []byte) bool { return !slices.ContainsFunc(msg, func(b byte) bool { return b != 0 }) }
	for want, plant := range map[string]func(*verbstest.Faults){
		"lost, repeated or corrupted": func(f *verbstest.Faults) {
			f.SetHook(func(call verbstest.Call) error {
				for _, wr := range call.Sends {
					if len(wr.Buf) > 1000 && !probe(wr.Buf) {
						wr.Buf[999]++
					}
				}
				return nil
			})
		},
		"hang": func(f *verbstest.Faults) {
			f.SetHook(func(call verbstest.Call) error {
				// Probes pass, or the Conn would end with an error rather than hang.
				if slices.ContainsFunc(call.Sends, func(wr verbs.SendWR) bool { return len(wr.Buf) > 1000 && !probe(wr.Buf) }) {
					return verbstest.ErrInjected
				}
				return nil
			})
		},
	} {
		r := &soakRun{
			soakCommand: &soakCommand{Program: &Program{Err: io.Discard}, addr: "mem://flawed", conns: 1, seed: 1, patience: 2 * time.Second},
			sharing:     transport.ShareNever,
		}
		r.device.open = func() verbs.Provider {
			f := verbstest.Inject(soft.NewMem(soft.Personality{}))
			plant(f)
			return f
		}
		require.NoError(t, r.run(1e9))
		require.NotEmpty(t, r.Problems)
		require.Contains(t, r.Problems[0], want)
	}
}

func TestGrowthIsToldFromNoise(t *testing.T) {
	steady, spiky, leaking := make([]int64, memorySteps), make([]int64, memorySteps), make([]int64, memorySteps)
	for i := range int64(memorySteps) {
		steady[i], spiky[i], leaking[i] = 20<<20, (20+i%2*i)<<20, (20+i)<<20
	}
	require.Equal(t, []bool{false, false, true}, []bool{grew(steady), grew(spiky), grew(leaking)})
}

func TestALeakIsToldFromAPoolThatFills(t *testing.T) {
	in := func(unit int64, samples ...int64) []int64 {
		for i := range samples {
			samples[i] *= unit
		}
		return samples
	}
	require.False(t, grewSteadily(in(1<<20, 15, 15, 15, 15, 15, 15, 15, 17, 17, 19, 19, 19)), "two late peaks")
	require.False(t, grewSteadily(in(1<<20, 19, 19, 20, 20, 21, 23, 25, 27, 27, 27, 27, 27)), "a pool that fills")
	require.False(t, grewSteadily(in(1<<10, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26)), "a few pages")
	require.True(t, grewSteadily(in(1<<20, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26)), "a leak")
	require.True(t, grewSteadily(in(1<<20, 15, 17, 19, 21, 23, 25, 27, 29, 29, 31, 33, 35)), "a leak that rests")
}
