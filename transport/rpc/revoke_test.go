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
	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/soft"
	"github.com/goxprt/xprt/verbs/verbstest"
)

// bothKindsOfKey has a device whose keys are windows, and one whose keys are registrations.
func bothKindsOfKey() []device {
	return []device{memDevice, memWith(soft.Personality{Name: "windowless", NoWindows: true})}
}

// rawWithKey returns a client driven by hand, an export of mem to it, and what its key opens.
func (r *rig) rawWithKey(mem []byte, access Access) (*raw, *Export, codec.Segment) {
	peers := r.notePeers()
	r.listen(Config{})
	w, peer := r.rawExtended(1, peers, codec.RPCAccess)
	e := r.export(peer, mem, access)
	w.send(codec.RDMAHeader{Proc: codec.ProcControl}, codec.KeyNotice{Kind: codec.NoticeAskKey, Handle: e.shared.Handle}.Append(nil))
	h, body := w.recv()
	for h.Proc != codec.ProcControl {
		h, body = w.recv()
	}
	key, _, err := codec.ParseKeyNotice(body)
	require.NoError(r.t, err)
	require.Equal(r.t, codec.ExportOK, key.Status)
	return w, e, codec.Segment{Handle: key.Key, Offset: key.Addr}
}

// An honest client checks its ranges itself, so only one that does not shows what the device enforces.
func TestAKeyOpensNoMoreThanItsExport(t *testing.T) {
	const margin, size = 100, 200
	for name, tt := range map[string]struct {
		access Access
		at     uint64 // in the Buffer
		lands  bool
	}{
		"within":    {ReadWrite, margin, true},
		"before":    {ReadWrite, margin - 1, false},
		"beyond":    {ReadWrite, margin + size, false},
		"read-only": {ReadOnly, margin, false},
	} {
		t.Run(name, func(t *testing.T) {
			each(t, bothKindsOfKey(), func(t *testing.T, r *rig) {
				buffer := r.buffer(size + 2*margin)
				w, e, opened := r.rawWithKey(buffer[margin:][:size], tt.access)
				opened.Offset += tt.at - margin
				w.write(opened, []byte{1})
				w.hangUp()
				require.Equal(t, tt.lands, slices.Contains(settled(t, e, buffer), 1), "whether the write has landed")
			})
		})
	}
}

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
	each(t, bothKindsOfKey(), func(t *testing.T, r *rig) {
		g, c := r.gate(echo), r.start()
		ctx, cancel := context.WithCancel(r.ctx())
		done := start(ctx, c, &Call{Proc: procTest, Into: r.buffer(100)})
		await(t, g.entered)
		err := r.requireToOutlastTheLink(c.Reconnect, func() error {
			cancel()
			return <-done
		})
		require.ErrorIs(t, err, context.Canceled)
		g.open()
	})
}

func TestAReadThatCannotBeTakenBackIsReported(t *testing.T) {
	r := newRig(t, memDevice)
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
}
