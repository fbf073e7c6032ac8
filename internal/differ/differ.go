//go:build unix

// Package differ tests that software fares no worse on xprt than on plain TCP when a process is
// killed, paused, restarted or stopped, or exits right after a Close. It plays each scenario on both, with the server and the client
// in child processes, and compares outcomes, never times.
//
// Unless a scenario says otherwise, xprt's time-outs are an hour. An outcome that xprt would reach
// only by waiting one out is thus a hang, and fails.
package differ

import (
	"context"
	"net"
	"sync"
	"testing"
)

// Software is a server and a client library, put to use as any program would.
type Software struct {
	NewServer func(Handler) Server
	NewClient func(addr string, dial Dial) (Client, error)
	// Describe returns the kind of a call's error, or its text if it is of no expected kind.
	Describe func(error) Outcome
	// ReportedAs gives what Describe returns in place of the kinds that the software does not tell apart.
	ReportedAs map[Outcome]Outcome
}

// A Handler returns the reply to a request.
type Handler func(ctx context.Context, request []byte) ([]byte, error)

// A Dial is a function like [net.Dialer.DialContext].
type Dial func(ctx context.Context, network, addr string) (net.Conn, error)

// A Server serves a Handler.
type Server interface {
	// Serve returns nil after Shutdown.
	Serve(net.Listener) error
	// Shutdown closes the listener, and waits for the calls in progress.
	Shutdown() error
}

// A Client makes one call at a time.
type Client interface {
	// Connect leaves a connection open and idle, without a call of the Handler.
	Connect(context.Context) error
	// Call makes a call that must not run twice.
	Call(ctx context.Context, request []byte) ([]byte, error)
	// CallRepeatable makes one that the software may send again.
	CallRepeatable(ctx context.Context, request []byte) ([]byte, error)
	Close() error
}

// width is how many scenarios play at once. They mostly wait, so go test's own limit is too low.
const width = 10

// Run plays every scenario as a subtest. The package's TestMain must call [Child] first.
func Run(t *testing.T, software Software) { runAll(t, scenarios, software) }

// RunStreams is like Run for a program that writes to a bare connection, closes it and exits.
func RunStreams(t *testing.T) { runAll(t, streamScenarios(), Software{}) }

func runAll(t *testing.T, scenarios []scenario, software Software) {
	var playing sync.WaitGroup
	places := make(chan struct{}, width)
	for _, s := range scenarios {
		places <- struct{}{}
		playing.Go(func() {
			defer func() { <-places }()
			t.Run(s.name, func(t *testing.T) { s.run(t, software) })
		})
	}
	playing.Wait()
}

func (s scenario) run(t *testing.T, software Software) {
	var onTCP, onXprt []observation
	var tcpErr, xprtErr error
	var playing sync.WaitGroup
	playing.Go(func() { onTCP, tcpErr = s.playOn(plainTCP) })
	playing.Go(func() { onXprt, xprtErr = s.playOn(xprt) })
	playing.Wait()
	if tcpErr != nil {
		t.Errorf("on TCP: %v", tcpErr)
	}
	if xprtErr != nil {
		t.Errorf("on xprt: %v", xprtErr)
	}
	if t.Failed() {
		return
	}
	for i, o := range onTCP {
		t.Logf("%s: %s on TCP, %s on xprt", o.subject, o.got, onXprt[i].got)
	}
	for _, complaint := range compare(onTCP, onXprt, s.differences, software.ReportedAs) {
		t.Error(complaint)
	}
}
