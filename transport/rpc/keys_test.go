package rpc

import (
	"context"
	"errors"
	"net"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/rawconn"
	"github.com/goxprt/xprt/internal/wire"
	"github.com/goxprt/xprt/sendctx"
	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/soft"
)

// An honest client checks its ranges itself, so only one that does not shows what the server and the device enforce.

// keyDevices has a device for each kind of key: a window, a window that opens all its region, and a registration.
func keyDevices() []device {
	if onRDMA() {
		return devices()
	}
	return []device{
		memDevice,
		memWith(soft.Personality{Name: "loose", LooseWindows: true}),
		memWith(soft.Personality{Name: "windowless", NoWindows: true}),
	}
}

// An asker is a client whose keys are handled by hand, on its first link. It implements [rawconn.Sideband].
type asker struct {
	t       testing.TB
	stream  net.Conn
	conn    rawconn.Conn
	link    *link.Link
	answers chan codec.KeyMessage
	wrote   chan error

	mu      sync.Mutex
	notices []byte
	wrs     []verbs.SendWR
}

// startAsker starts a server, and returns an asker and the Peer for it.
func (r *rig) startAsker(cfg Config) (*asker, *Peer) {
	peers := r.notePeers()
	r.listen(cfg)
	return r.dialAsker(), await(r.t, peers)
}

func (r *rig) dialAsker() *asker {
	cfg, err := r.config(Config{}).resolve()
	require.NoError(r.t, err)
	conn, err := rawconn.Dial(r.ctx(), r.addr, cfg.links, cfg.linkService(nil))
	require.NoError(r.t, err)
	r.t.Cleanup(func() { abort(conn) })
	w := &asker{t: r.t, stream: conn, conn: rawconn.Of(conn), answers: make(chan codec.KeyMessage, 64), wrote: make(chan error, 1)}
	w.conn.SetSideband(func(l *link.Link, _ bool, _ int) rawconn.Sideband {
		if w.link != nil {
			return nil
		}
		w.link = l
		return w
	})
	w.greet()
	return w
}

func (w *asker) greet() {
	call := codec.CallHeader{
		RPCVersion: codec.RPCVersion, Program: codec.ExtensionProgram, Version: codec.ExtensionVersion, Procedure: codec.ProcGreeting,
	}
	greeting := codec.Greeting{Version: codec.CallsVersion, Credits: 1, MaxPayload: 1 << 20}
	msg := greeting.Append(call.Append(nil))
	_, err := w.stream.Write(append(codec.AppendMark(nil, len(msg)), msg...))
	require.NoError(w.t, err)
	_, err = w.stream.Read(msg)
	require.NoError(w.t, err)
}

func (w *asker) tell(notices []byte) {
	w.mu.Lock()
	w.notices = append(w.notices, notices...)
	w.mu.Unlock()
	w.conn.Pump()
}

func (w *asker) ask(name codec.KeyName) codec.KeyMessage {
	w.tell((&codec.KeyMessage{Action: codec.KeyAsk, KeyName: name}).Append(nil))
	return await(w.t, w.answers)
}

func (w *asker) key(e *Export) codec.KeyMessage {
	key := w.ask(codec.KeyName{Handle: e.shared.Handle})
	require.Equal(w.t, codec.KeyGive, key.Action)
	return key
}

// write writes a 1, and returns when it has landed or the link has failed.
func (w *asker) write(rkey uint32, addr uint64) {
	slab, err := w.link.Domain().New(2, verbs.AccessLocalWrite|verbs.AccessReadTarget)
	require.NoError(w.t, err)
	slab.Bytes()[0] = 1
	w.mu.Lock()
	w.wrs = []verbs.SendWR{
		{Op: verbs.OpWrite, Buf: slab.Bytes()[:1], LKey: slab.LKey(), RKey: rkey, RemoteAddr: addr},
		{Op: verbs.OpRead, Buf: slab.Bytes()[1:2], LKey: slab.LKey(), RKey: rkey, RemoteAddr: addr},
	}
	w.mu.Unlock()
	w.conn.Pump()
	if errors.Join(await(w.t, w.wrote), await(w.t, w.wrote)) != nil { // siw takes seconds to give up a connect that is cut short
		eventually(w.t, "the Conn has a new link", func() bool { return w.conn.Link() != nil && w.conn.Link() != w.link })
	}
	require.NoError(w.t, w.conn.Abort())
	await(w.t, w.link.Done())
	require.NoError(w.t, slab.Close())
}

func (w *asker) Due() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return len(w.notices)+len(w.wrs) > 0
}

func (w *asker) Fill(batch *sendctx.Ring) (added bool, noticeBytes int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, wr := range w.wrs {
		batch.Add(wr, w)
	}
	added, w.wrs = len(w.wrs) > 0, nil
	return added, len(w.notices)
}

func (w *asker) Notices(buf []byte) int {
	w.mu.Lock()
	defer w.mu.Unlock()
	n := copy(buf, w.notices)
	w.notices = w.notices[n:]
	return n
}

func (w *asker) Take(notices []byte) error {
	for notice := range slices.Chunk(notices, codec.KeyMessageSize) {
		m, _, err := codec.ParseKeyMessage(notice)
		if err != nil {
			return err
		}
		w.answers <- m
	}
	return nil
}

func (w *asker) Completed(err error)            { w.wrote <- err }
func (*asker) Owed() (owed bool, bytes int)     { return false, 0 }
func (*asker) Traffic() (sent, received uint64) { return 0, 0 }
func (*asker) Close()                           {}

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
			each(t, keyDevices(), func(t *testing.T, r *rig) {
				buffer := r.buffer(size + 2*margin)
				w, peer := r.startAsker(Config{TrustedPeers: true})
				e := r.export(peer, buffer[margin:][:size], tt.access)
				key := w.key(e)
				w.write(key.RKey, key.Addr+tt.at-margin)
				require.Equal(t, tt.lands, slices.Contains(settled(t, e, buffer), 1), "whether the write has landed")
			})
		})
	}
}

func TestAKeyIsOfNoUseToAnotherClient(t *testing.T) {
	each(t, keyDevices(), func(t *testing.T, r *rig) {
		owner, peer := r.startAsker(Config{})
		buffer, other := r.buffer(100), r.dialAsker()
		e := r.export(peer, buffer, ReadWrite)
		name := codec.KeyName{Handle: e.shared.Handle}
		require.Equal(t, codec.ExportUnknown, other.ask(name).Status)

		key := owner.ask(name)
		if !owner.link.Domain().Attr.Windows {
			require.Equal(t, codec.ExportNoKey, key.Status, "any peer could use a registration's key")
			return
		}
		require.Equal(t, codec.KeyGive, key.Action)
		other.write(key.RKey, key.Addr)
		require.NoError(t, owner.conn.Abort())
		require.NotContains(t, settled(t, e, buffer), byte(1))
	})
}

func TestAClientGetsOnlyTheKeysThatItNeeds(t *testing.T) {
	r := newRig(t, memDevice)
	w, peer := r.startAsker(Config{})
	handle := r.export(peer, r.buffer(1), ReadOnly).shared.Handle
	require.Equal(t, codec.ExportOutOfRange, w.ask(codec.KeyName{Handle: handle, Segment: 1}).Status)
	require.Equal(t, codec.ExportUnknown, w.ask(codec.KeyName{Handle: codec.Handle{Serial: 2, Size: pulled}}).Status, "no such payload")
	given := 0
	for range 10 {
		if w.ask(codec.KeyName{Handle: handle}).Action == codec.KeyGive {
			given++
		}
	}
	require.Equal(t, 4, given)

	w.tell(make([]byte, codec.KeyMessageSize))
	await(t, w.link.Done())
}

func TestAClientThatKeepsAPulledReplyIsDropped(t *testing.T) {
	inVirtualTime(t, memDevice, func(t *testing.T, r *rig) {
		r.links.PeerTimeout, r.links.KeepAlive, r.links.ResumeWindow = time.Second, 100*time.Millisecond, time.Second
		w, peer := r.startAsker(Config{MaxMemory: wholeQuota})
		other := r.dial(Config{})
		call := codec.CallFrame{
			Kind: codec.KindCall, Flags: codec.FlagEager | codec.FlagTakesData, Length: 4, Size: 4,
			Program: procFill.Program, Version: procFill.Version, Procedure: procFill.Procedure,
		}
		_, err := w.stream.Write(append(call.Append(nil), words(wholeQuota-4)...))
		require.NoError(t, err)
		key := await(t, w.answers)

		waiting := async(func() error { return count(r.ctx(), other, 2, wholeQuota/2) })
		for end := time.Now().Add(waitLimit / 2); peer.Context().Err() == nil; time.Sleep(10 * time.Millisecond) {
			require.True(t, time.Now().Before(end), "the client was not dropped")
			w.tell((&codec.KeyMessage{Action: codec.KeyReturn, ID: key.ID, Used: true}).Append(nil)) // it claims progress
			w.tell((&codec.KeyMessage{Action: codec.KeyAsk, KeyName: key.KeyName}).Append(nil))
			select {
			case key = <-w.answers:
			case <-peer.Context().Done():
			}
		}
		require.ErrorIs(t, context.Cause(peer.Context()), wire.ErrStalled)
		require.NoError(t, await(t, waiting))
	})
}
