package rpc

import (
	"runtime"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"

	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/verbstest"
)

func TestCloseFreesWhatBulkCallsRegistered(t *testing.T) {
	r := newRig(t, foreign(memDevice))
	for range 30 {
		c := r.start()
		require.NoError(t, c.Do(r.ctx(), &Call{Proc: Proc{testProgram, 1, 0}, Data: pattern(64 << 10)}))
		require.NoError(t, c.Close())
		require.NoError(t, r.server.Close())
		require.Zero(t, r.auditor.Stats().Open.MRs)
	}
}

// The ring of a queue pair that cannot be destroyed reports its last invalidate long after that call has returned.
func TestALateCompletionMeetsNoOtherCall(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1)) // so that a pool hands back what it was last given
	r := newRig(t, foreign(memDevice))
	g := r.gate(echo)
	c := r.start()
	var qp atomic.Uint32
	stuck := atomic.NewBool(true)
	r.faults.SetHook(func(call verbstest.Call) error {
		invalidates := slices.ContainsFunc(call.Sends, func(wr verbs.SendWR) bool { return wr.Op == verbs.OpInvalidate })
		if invalidates && qp.CompareAndSwap(0, call.QP) || call.Name == "QP.Close" && call.QP == qp.Load() && stuck.Load() {
			return verbstest.ErrInjected
		}
		return nil
	})
	require.NoError(t, c.Do(r.ctx(), &Call{Proc: procFill, Args: words(64 << 10), Into: r.buffer(64 << 10)}))
	next := start(r.ctx(), c, &Call{Proc: procTest, Into: r.buffer(64 << 10)})
	await(t, g.entered)
	stuck.Store(false)
	eventually(t, "the queue pair is destroyed", func() bool { return r.auditor.Stats().Open.QPs == 2 })
	g.open()
	require.NoError(t, await(t, next))
}
