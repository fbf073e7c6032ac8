package suite

import (
	"context"
	"errors"
	"fmt"
	"runtime/pprof"
	"sync"
	"time"

	"github.com/goxprt/xprt/bench/internal/fabric"
	"github.com/goxprt/xprt/bench/internal/meter"
	"github.com/goxprt/xprt/bench/internal/stack"
)

// A fixture is a server and its clients.
type fixture struct {
	host    *stack.Host
	clients []stack.Client
	// closeClients does nothing after its first call.
	closeClients func()
	// links is how many links each client keeps active.
	links  int
	fabric *fabric.Fabric // nil if they dial the server as it is
	// routes has what to dial for each of the fabric's paths.
	routes []string
}

// fanOut limits concurrent dials and closes outside the measurements.
const fanOut = 32

// each calls f for 0 to n-1, on at most width goroutines, each of which stops at an error. It
// returns the first.
func each(n, width int, f func(i int) error) error {
	var (
		wg    sync.WaitGroup
		once  sync.Once
		first error
	)
	for start := range min(n, width) {
		wg.Go(func() {
			for i := start; i < n; i += width {
				if err := f(i); err != nil {
					once.Do(func() { first = err })
					return
				}
			}
		})
	}
	wg.Wait()
	return first
}

func (h *harness) launch(s stack.Stack, spec stack.Spec, n int, path *stack.Path) (*fixture, error) {
	spec.Stack = s.Name
	url, err := h.host.Start(spec)
	if err != nil {
		return nil, err
	}
	f := &fixture{host: h.host, clients: make([]stack.Client, n), links: 1}
	if s.RPC {
		f.links = spec.Links
	}
	f.closeClients = sync.OnceFunc(func() {
		_ = each(n, fanOut, func(i int) error {
			if c := f.clients[i]; c != nil {
				_ = c.Close() // what matters shows as a loss or a leak
			}
			return nil
		})
	})
	if h.newFabric != nil {
		f.fabric = h.newFabric(s)
	}
	if err := h.connect(f, s, spec, url, path); err != nil {
		_, _ = f.close()
		return nil, err
	}
	return f, nil
}

func (h *harness) connect(f *fixture, s stack.Stack, spec stack.Spec, url string, path *stack.Path) (err error) {
	if f.fabric != nil {
		if f.routes, err = f.fabric.Routes(url); err != nil {
			return err
		}
		url, spec = f.routes[0], spec.Over(f.fabric, f.routes)
	}
	err = each(len(f.clients), fanOut, func(i int) (err error) {
		ctx, cancel := context.WithTimeout(context.Background(), h.patience)
		defer cancel()
		f.clients[i], err = s.Dial(ctx, url, spec, path)
		return err
	})
	if err != nil {
		return err
	}
	return h.awaitLinks(f)
}

func (f *fixture) counters() (sum stack.Counters) {
	for _, c := range f.clients {
		sum = sum.Plus(c.Counters())
	}
	return sum
}

func (f *fixture) close() (stack.Report, error) {
	f.closeClients()
	report, err := f.host.Stop()
	if f.fabric != nil {
		err = errors.Join(err, f.fabric.Close())
	}
	return report, err
}

// withWatchdog runs work, and ends the fixture's calls if it takes longer than expected plus the patience.
func (h *harness) withWatchdog(f *fixture, expected time.Duration, work func() error) error {
	fired := make(chan struct{})
	limit := time.AfterFunc(expected+h.patience, func() {
		defer close(fired)
		h.dumpGoroutines()
		f.closeClients()
	})
	err := work()
	if !limit.Stop() {
		<-fired
		return fmt.Errorf("hang: not done %v after it was due", h.patience)
	}
	return err
}

func (p *Program) dumpGoroutines() { _ = pprof.Lookup("goroutine").WriteTo(p.Err, 1) }

// baseline returns the resources after one connection has come and gone, since runtimes and
// libraries keep some from their first use.
func (h *harness) baseline(st stack.Stack) (meter.Resources, error) {
	f, err := h.launch(st, h.spec, 1, nil)
	if err != nil {
		return meter.Resources{}, err
	}
	if _, err := f.close(); err != nil {
		return meter.Resources{}, err
	}
	last, err := h.host.BothHeld()
	for deadline := time.Now().Add(h.patience); err == nil && time.Now().Before(deadline); {
		time.Sleep(20 * time.Millisecond)
		previous := last
		if last, err = h.host.BothHeld(); last.Registered == 0 && len(previous.Leaks(last)) == 0 {
			break
		}
	}
	return last, err
}
