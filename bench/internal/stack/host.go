package stack

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/rpc"
	"os"
	"time"

	"github.com/goxprt/xprt/bench/internal/meter"
	"github.com/goxprt/xprt/internal/child"
)

// hostTimeout limits each request to a Host. Closing thousands of Conns is the slowest.
const hostTimeout = 2 * time.Minute

// A Host is where servers run, one at a time.
type Host struct {
	// OtherProcess says that the servers do not run in this process.
	OtherProcess bool

	client *rpc.Client
	wait   func() error
	child  *child.Process
}

// Local returns a Host in this process.
func Local(stacks []Stack) *Host {
	near, far := net.Pipe()
	done := make(chan error)
	go func() {
		Serve(far, stacks)
		close(done)
	}()
	return &Host{client: rpc.NewClient(near), wait: func() error { return <-done }}
}

// Child starts this program with args, which must make it run Serve on its standard input and output.
func Child(args ...string) (*Host, error) {
	p, err := child.Start(args, nil, os.Stderr)
	if err != nil {
		return nil, fmt.Errorf("start the server process: %w", err)
	}
	return &Host{OtherProcess: true, child: p, client: rpc.NewClient(p), wait: func() error {
		defer time.AfterFunc(10*time.Second, func() { _ = p.Kill() }).Stop()
		return p.Wait()
	}}, nil
}

// A Duplex joins two pipes.
type Duplex struct {
	io.Reader
	io.WriteCloser
}

// Remote connects to a process that runs Serve on a TCP address.
func Remote(addr string) (*Host, error) {
	c, err := net.DialTimeout("tcp", addr, 10*time.Second)
	if err != nil {
		return nil, fmt.Errorf("%w; start \"bench server -listen %s\" there", err, addr)
	}
	return &Host{OtherProcess: true, client: rpc.NewClient(c), wait: func() error { return nil }}, nil
}

func ask[R, A any](h *Host, method string, argument A) (R, error) {
	return askWithin[R](h, method, argument, hostTimeout)
}

func askWithin[R, A any](h *Host, method string, argument A, timeout time.Duration) (R, error) {
	var none R
	reply, limit := new(R), time.NewTimer(timeout)
	defer limit.Stop()
	select {
	case call := <-h.client.Go("Host."+method, argument, reply, nil).Done:
		if call.Error != nil {
			return none, fmt.Errorf("server: %q", call.Error.Error())
		}
		return *reply, nil
	case <-limit.C:
		return none, fmt.Errorf("server: no answer to %s in %v", method, timeout)
	}
}

// Start starts a server and returns what to dial.
func (h *Host) Start(spec Spec) (string, error) { return ask[string](h, "Start", spec) }

// Stop ends the server, if there is one.
func (h *Host) Stop() (Report, error) { return ask[Report](h, "Stop", struct{}{}) }

// Spent returns the work of the host's process.
func (h *Host) Spent() (meter.Work, error) { return ask[meter.Work](h, "Spent", struct{}{}) }

// Held returns the resources of the host's process.
func (h *Host) Held() (meter.Resources, error) { return ask[meter.Resources](h, "Held", struct{}{}) }

// Spin keeps every processor of the host's process busy for d, and returns after that.
func (h *Host) Spin(d time.Duration) error {
	_, err := askWithin[struct{}](h, "Spin", d, d+hostTimeout)
	return err
}

// BothSpent returns the work of the host's process and of this one together.
func (h *Host) BothSpent() (meter.Work, error) {
	if !h.OtherProcess {
		return Spent(), nil
	}
	w, err := h.Spent()
	return w.Plus(Spent()), err
}

// BothHeld returns the resources of the host's process and of this one together.
func (h *Host) BothHeld() (meter.Resources, error) {
	if !h.OtherProcess {
		return Held(), nil
	}
	r, err := h.Held()
	return r.Plus(Held()), err
}

// Close ends the server, and the process if it is a child.
func (h *Host) Close() error { return errors.Join(h.client.Close(), h.wait()) }

// Pause stops the process of a Host from [Child], until resume is called.
func (h *Host) Pause() (resume func() error, _ error) { return h.child.Resume, h.child.Pause() }

// Kill ends a Host from [Child] as a crash would, and takes the place of Close.
func (h *Host) Kill() error {
	err := h.child.Kill()
	_ = h.Close() // it reports the kill
	return err
}
