package rpc

import (
	"context"
	"errors"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/wire"
	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/soft"
	"github.com/goxprt/xprt/verbs/verbstest"
)

// requireToOutlastTheLink runs breakLink while no queue pair can be stopped, and then wait, which must not
// return before they can. On a slow machine this can pass wrongly, but never fail wrongly.
func (r *rig) requireToOutlastTheLink(breakLink func(), wait func() error) error {
	stopping, mayStop := make(chan struct{}), make(chan struct{})
	noteStopping, letStop := sync.OnceFunc(func() { close(stopping) }), sync.OnceFunc(func() { close(mayStop) })
	defer letStop()
	r.faults.SetHook(func(call verbstest.Call) error {
		if call.Name == "QP.SetError" {
			noteStopping()
			<-mayStop
		}
		return nil
	})
	breakLink()
	await(r.t, stopping)
	done := async(wait)
	time.Sleep(20 * time.Millisecond)
	require.Empty(r.t, done, "the memory was given back while the link still worked")
	letStop()
	return await(r.t, done)
}

func TestACallKeepsItsBufferUntilALostLinkHasStopped(t *testing.T) {
	each(t, keyDevices(), func(t *testing.T, r *rig) {
		// The Placer holds the call up while the server has a key to its Data.
		entered, release := make(chan struct{}), make(chan struct{})
		defer close(release)
		r.mux.Handle(procTest, echoPlaced)
		r.mux.Place(procTest, func(context.Context, *Request, int) (Placement, error) {
			close(entered)
			<-release
			return Placement{}, nil
		})
		r.listen(Config{TrustedPeers: true})
		c := r.dial(Config{TrustedPeers: true})
		ctx, cancel := context.WithCancel(r.ctx())
		done := start(ctx, c, &Call{Proc: procTest, Data: r.buffer(pulled)})
		await(t, entered)
		err := r.requireToOutlastTheLink(c.Reconnect, func() error {
			cancel()
			return <-done
		})
		require.ErrorIs(t, err, context.Canceled)
	})
}

func TestAReadThatCannotBeTakenBackIsReported(t *testing.T) {
	inVirtualTime(t, memDevice, func(t *testing.T, r *rig) {
		r.links.DrainTimeout = 10 * time.Millisecond
		c, peer := r.startWithPeer(Config{})
		handle := r.export(peer, r.buffer(100), ReadOnly).Handle()
		b, err := NewBuffer(100)
		require.NoError(t, err)
		require.NoError(t, c.ReadAt(r.ctx(), handle, b.Bytes(), 0))

		ctx, cancel := context.WithCancel(r.ctx())
		r.faults.SetHook(func(call verbstest.Call) error {
			if call.Name == "QP.SetError" || call.Name == "QP.Close" {
				return verbstest.ErrInjected
			}
			if slices.ContainsFunc(call.Sends, func(wr verbs.SendWR) bool { return wr.Op == verbs.OpRead }) {
				cancel()
			}
			return nil
		})
		r.faults.BlackHoleLinks()
		err = c.ReadAt(ctx, handle, b.Bytes(), 0)
		r.faults.SetHook(nil)
		r.faults.KillLinks()
		r.faults.Restore()
		require.ErrorIs(t, err, ErrBufferExposed)

		require.NoError(t, errors.Join(c.Close(), r.server.Close()))
		eventually(t, "the device lets go after all", func() bool { return r.auditor.Stats().Open.QPs == 0 })
		b.mem.Pardon()
		require.NoError(t, b.Close())
	})
}

// An exposingAssociation fails each call with cause, and could not take its memory back.
type exposingAssociation struct {
	wire.Association
	cause error
	sent  bool
}

func (s exposingAssociation) RoundTrip(_ context.Context, call *wire.Call) error {
	call.Sent = s.sent
	return errors.Join(ErrBufferExposed, s.cause)
}

func TestExposedMemoryIsReportedWhateverElseHasFailed(t *testing.T) {
	refusal := &wire.Failure{Status: codec.Status{Code: codec.SystemError}}
	for _, tc := range []struct {
		assoc exposingAssociation
		want  error
	}{
		{exposingAssociation{cause: &wire.Ended{}, sent: true}, ErrOutcomeUnknown},
		{exposingAssociation{cause: refusal, sent: true}, ErrSystem},
		{exposingAssociation{cause: &wire.Ended{}}, ErrNotSent},
		{exposingAssociation{cause: wire.ErrAbsent}, ErrNotSent},
	} {
		t.Run(tc.want.Error(), func(t *testing.T) {
			r := newRig(t, memDevice)
			for _, caller := range []Caller{r.start(), r.pool([]string{r.addr}, Config{})} {
				assoc := tc.assoc
				err := caller.Do(r.ctx(), &Call{Proc: procEcho, Idempotent: true, OnSend: func(server *Peer) error {
					require.Nil(t, assoc.Association, "it was sent again")
					assoc.Association = server.assoc.Association
					server.assoc.Association = assoc
					return nil
				}})
				require.ErrorIs(t, err, ErrBufferExposed)
				require.ErrorIs(t, err, tc.want)
			}
		})
	}
}

// requireToOutlastATakeover is requireToOutlastTheLink for a link with a key to an export. Its standby takes over
// before the drain.
func requireToOutlastATakeover(t *testing.T, wait func(r *rig, c *Client, e *Export) error) {
	each(t, []device{tcpDevice, tcpWith(soft.Personality{Name: "windowless", NoWindows: true})}, func(t *testing.T, r *rig) {
		r.links.Standby = true
		c := r.startCabled(Config{TrustedPeers: true})
		e := r.export(c.peer, r.buffer(100), ReadWrite)
		require.NoError(t, c.WriteAt(r.ctx(), e.Handle(), pattern(100), 0))
		awaitStandby(t, c.Client)
		takeOver := func() {
			c.Reconnect()
			eventually(t, "the server has the next link", func() bool { return r.server.Stats().Reconnects > 0 })
		}
		require.NoError(t, r.requireToOutlastTheLink(takeOver, func() error { return wait(r, c.Client, e) }))
	})
}

// A key that is freed while its queue pair works could come to open other memory to a write that is on its way.
func TestCloseWaitsUntilALostLinkHasStopped(t *testing.T) {
	requireToOutlastATakeover(t, func(_ *rig, _ *Client, e *Export) error { return e.Close() })
}

func TestNoWriteFollowsUntilALostLinkHasStopped(t *testing.T) {
	requireToOutlastATakeover(t, func(r *rig, c *Client, e *Export) error { return c.WriteAt(r.ctx(), e.Handle(), pattern(100), 0) })
}
