package transport_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"

	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs/soft"
	"github.com/goxprt/xprt/verbs/verbstest"
)

// converse connects, exchanges data through a reconnect, and closes. Only listening and dialing
// may fail; an established Conn must recover from any one fault.
func converse(t *testing.T, r *rig) error {
	r.drainsMayFail = true
	r.configure(func(c *transport.Config) {
		c.SendDepth, c.RecvDepth, c.BufferSize, c.Polling = 4, 4, 1<<10, transport.PollEvents
	})
	ln, err := transport.Listen(r.addr, &r.server.cfg)
	if err != nil {
		return err
	}
	defer ln.Close()
	r.ln, r.url = ln, ln.URL()
	client, err := r.tryDial()
	if err != nil {
		return err
	}
	server := r.accept()
	data := noiseBytes(1, 3<<10)
	for round := range 2 {
		write(t, client, data)
		write(t, server, data)
		if round == 1 {
			client.Reconnect()
		}
		expect(t, server, data)
		expect(t, client, data)
	}
	require.NoError(t, client.CloseWrite())
	expectEOF(t, server)
	require.NoError(t, server.Close())
	expectEOF(t, client)
	require.NoError(t, client.Close())
	return nil
}

// recoversOrExplains runs the conversation with a fault on one side.
func recoversOrExplains(t *testing.T, r *rig, side string) {
	if err := converse(t, r); err != nil {
		require.NotErrorIs(t, err, context.DeadlineExceeded)
		require.NotErrorIs(t, err, io.EOF)
		require.IsType(t, &net.OpError{}, err)
		failed := r.side(side).Failed()
		require.NotEmpty(t, failed, "%v", err)
		// A failed CQ takes its queue pairs with it, and the dial may hear of that first.
		if !strings.HasPrefix(failed, "CQ.") {
			// A listener that is closed, to bind again, resets the requests that wait.
			require.Regexp(t, "injected fault|refused|connection reset", err)
		}
	}
}

func TestEachVerbsCallFailsInTurn(t *testing.T) {
	stride := sized(1, 11)
	if testing.Short() {
		stride = max(stride, 3)
	}
	for _, n := range bothPools(providers()) {
		for _, side := range []string{"dialer", "listener"} {
			call := 1
			for name := "?"; name != "" && !t.Failed(); call += stride {
				t.Run(fmt.Sprint(n.name, "/", side, "/", call), func(t *testing.T) {
					r := newRig(t, n)
					h := r.side(side)
					defer func() {
						if name = h.Failed(); t.Failed() {
							t.Log("the call was", name)
						}
					}()
					h.FailCall(call)
					recoversOrExplains(t, r, side)
				})
				if name == "SRQ.PostRecv" {
					call += sized(7, 50) // hundreds of these come in a row, and all end alike
				}
			}
			require.Greater(t, call, 30, "the sweep ended early")
		}
	}
}

// The scheduler decides which call is the n-th, so the sweep may pass over those that are made
// once for each link. This names them, on every personality.
func TestEachStepOfALinksLifeFails(t *testing.T) {
	steps := map[string][]string{
		"dialer":   {"Provider.Resolve", "Endpoint.CreateQP", "Endpoint.Connect", "QP.SetError", "Endpoint.Disconnect", "QP.Close"},
		"listener": {"Endpoint.CreateQP", "Endpoint.Accept", "QP.SetError", "Endpoint.Disconnect", "QP.Close"},
	}
	var nets []network
	for _, p := range soft.Personalities() {
		nets = append(nets, memNetwork(p))
	}
	for side, names := range steps {
		for _, name := range names {
			t.Run(side+"/"+name, func(t *testing.T) {
				each(t, sized(bothPools(withDevice(nets...)), withDevice()), func(t *testing.T, r *rig) {
					var calls atomic.Int32
					nth := int32(2) // of the redial
					if name == "QP.SetError" || name == "Endpoint.Disconnect" || name == "QP.Close" {
						nth = 1 // of the drain before it
					}
					r.side(side).SetHook(func(c verbstest.Call) error {
						if c.Name == name && calls.Inc() == nth {
							return verbstest.ErrInjected
						}
						return nil
					})
					require.NoError(t, converse(t, r))
					eventually(t, "the call is made", func() bool { return calls.Load() >= nth })
				})
			})
		}
	}
}
