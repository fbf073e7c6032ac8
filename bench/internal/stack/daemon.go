package stack

import (
	"errors"
	"fmt"
	"io"
	"net/rpc"
	"runtime"
	"slices"
	"sync"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/bench/internal/check"
	"github.com/goxprt/xprt/bench/internal/meter"
	"github.com/goxprt/xprt/transport"
)

// Spent returns the work of this process.
func Spent() meter.Work {
	w := meter.Spent()
	w.EmptyPolls = emptyPolls.Load()
	return w
}

// Held returns the resources of this process.
func Held() meter.Resources {
	r := meter.Held()
	r.Registered = gauge().Stats().Total.RegisteredBytes
	return r
}

// gauge is a closed listener, whose statistics still give the process's registered bytes.
var gauge = sync.OnceValue(func() *transport.Listener {
	ln, err := transport.Listen("mem://bench-gauge", nil)
	if err != nil {
		panic(err) // nothing else has the name, and mem:// needs no resource
	}
	_ = ln.Close()
	return ln
})

// Serve runs servers for the Host at the other end of c, until that ends.
func Serve(c io.ReadWriteCloser, stacks []Stack) {
	d, s := &daemon{stacks: append(slices.Clip(stacks), ReadAt())}, rpc.NewServer()
	if err := s.RegisterName("Host", d); err != nil {
		panic(err)
	}
	s.ServeConn(c)
	_ = d.Stop(struct{}{}, new(Report))
}

// A Report is what a server saw.
type Report struct {
	Counters Counters
	// Requests is counted only by the Checked service.
	Requests check.Tally
}

// A daemon runs one server at a time. Its methods are in the form that net/rpc asks for.
type daemon struct {
	stacks []Stack

	mu     sync.Mutex
	server Server
	ledger *check.Ledger
}

func (d *daemon) Start(spec Spec, url *string) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	i := slices.IndexFunc(d.stacks, func(s Stack) bool { return s.Name == spec.Stack })
	switch {
	case i < 0:
		return fmt.Errorf("the server has no stack %q; run the same program on both hosts", spec.Stack)
	case d.server != nil:
		return errors.New("a server is running already")
	case spec.Size < 1 || spec.Reply < 0 || max(spec.Size, spec.Reply) > MaxSize:
		return fmt.Errorf("sizes must be from 1 B to %s", meter.Bytes(MaxSize))
	}
	d.ledger = new(check.Ledger)
	server, err := d.stacks[i].Listen(spec, spec.Handler(d.ledger))
	if err != nil {
		return err
	}
	d.server, *url = server, server.URL()
	return nil
}

func (d *daemon) Stop(_ struct{}, r *Report) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.server == nil {
		return nil
	}
	err := d.server.Close()
	*r = Report{d.server.Counters(), d.ledger.Tally()}
	d.server, d.ledger = nil, nil
	return err
}

func (d *daemon) Spent(_ struct{}, w *meter.Work) error {
	*w = Spent()
	return nil
}

func (d *daemon) Spin(length time.Duration, _ *struct{}) error {
	var over atomic.Bool
	var wg sync.WaitGroup
	time.AfterFunc(length, func() { over.Store(true) })
	for range runtime.GOMAXPROCS(0) {
		wg.Go(func() {
			for !over.Load() {
			}
		})
	}
	wg.Wait()
	return nil
}

func (d *daemon) Held(_ struct{}, r *meter.Resources) error {
	*r = Held()
	return nil
}
