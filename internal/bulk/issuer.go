package bulk

import (
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/fifo"
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/sendctx"
	"github.com/goxprt/xprt/verbs"
)

// maxKeysPerSegment is how many keys a segment has on one link: the one that is held, and those being revoked.
const maxKeysPerSegment = 4

// An issuer is the keys that this side has made on one link, until they are freed.
type issuer struct {
	issued   map[uint32]*issuedKey
	lastID   uint32
	offered  int       // how many of the keys are to offers
	pulledAt time.Time // when the peer last got further with one of those

	alarm   *time.Timer // fires at the earliest of the keys' deadlines, or before
	alarmAt time.Time   // zero unless it is running
}

// An issuedKey opens one segment on one link: by a window, or for a trusted peer by a registration of its own.
type issuedKey struct {
	ch     *channel
	id     uint32
	name   codec.KeyName
	export *Export
	lost   atomic.Pointer[chan struct{}] // set when its link is lost while it works; closed when it is freed
	entry  fifo.Node[*issuedKey]         // among the export's keys

	// Guarded by the endpoint's mu.
	state    keyState
	recalled bool
	deadline time.Time
	overdue  func(*issuedKey) // runs at the deadline, under that lock; nil if there is none

	// Only the goroutine that makes the key, and later the one that frees it, writes these.
	pin    pin
	window *region.Window
	bind   verbs.Bind
	uses   bool // it counts among the export's users
}

type keyState uint8

const (
	making   keyState = iota
	held              // the peer has it
	revoking          // its window's invalidate is queued or posted
	freeing
)

// works reports whether the key may still open its memory to the peer.
func (k *issuedKey) works() bool { return k.state == held || k.state == revoking }

// A windowRequest is a bind or an invalidate that waits to be posted.
type windowRequest struct {
	wr   verbs.SendWR
	done sendctx.Completer
}

func (ch *channel) takeAskLocked(name codec.KeyName) {
	x, status := ch.offers[name.Handle.Serial], codec.ExportOK
	switch _, size := bounds(name); {
	case !isOffer(name.Handle) && ch.cfg.Find != nil:
		if x, status = ch.cfg.Find(name.Handle); status == codec.ExportOK && size <= 0 {
			status = codec.ExportOutOfRange
		}
	case x == nil || x.Handle != name.Handle || size <= 0:
		status = codec.ExportUnknown
	}
	var k *issuedKey
	if status == codec.ExportOK {
		k, status = ch.newKeyLocked(x, name)
	}
	if k == nil {
		ch.tellLocked(codec.KeyMessage{Action: codec.KeyDeny, KeyName: name, Status: status})
		return
	}
	go func() {
		k.issue(true)
		ch.conn.Pump()
	}()
}

// newKeyLocked returns a key for issue, or why there is none.
func (ch *channel) newKeyLocked(x *Export, name codec.KeyName) (*issuedKey, codec.ExportStatus) {
	x.mu.Lock()
	defer x.mu.Unlock()
	switch {
	case x.closing:
		return nil, codec.ExportClosed
	case !ch.usable, len(ch.issued) >= 2*MaxKeys, x.keysToLocked(name, ch) >= maxKeysPerSegment:
		return nil, codec.ExportNoKey
	case ch.issued == nil:
		ch.issued = make(map[uint32]*issuedKey)
	}
	for ch.lastID++; ch.issued[ch.lastID] != nil; {
		ch.lastID++
	}
	k := &issuedKey{ch: ch, id: ch.lastID, name: name, export: x, uses: true}
	ch.issued[k.id] = k
	if isOffer(name.Handle) {
		ch.offered++
	}
	x.keys.Push(&k.entry, k)
	x.users++
	return k, codec.ExportOK
}

// issue makes the key and queues it for the peer. If that fails, a peer that has asked is told why.
func (k *issuedKey) issue(asked bool) {
	ch := k.ch
	k.export.AwaitLostKeys()
	made := k.make()
	ch.mu.Lock()
	if made && !k.recalled && !ch.lost {
		k.giveLocked()
		ch.mu.Unlock()
		return
	}
	denial := codec.KeyMessage{Action: codec.KeyDeny, KeyName: k.name, Status: codec.ExportNoKey}
	if k.recalled {
		denial.Status = codec.ExportClosed
	}
	if k.state = freeing; asked {
		ch.tellLocked(denial)
	}
	ch.mu.Unlock()
	k.free()
}

// make registers the segment, or a copy of it, and finds a window. It reports whether it could.
func (k *issuedKey) make() bool {
	ch, spans := k.ch, k.export.appendSpans(make([][]byte, 0, 2), k.name)
	u := use{remote: verbs.AccessRemoteRead, long: !isOffer(k.name.Handle)}
	if k.name.Handle.Writable {
		u.remote |= verbs.AccessRemoteWrite
	}
	k.bind.Access = u.remote
	if buffer := region.BufferOf(spans[0]); len(spans) == 1 && !buffer.Quarantined() && ch.reaches(spans[0], buffer) {
		if !ch.pinOwn(&k.pin, spans[0], buffer, u) {
			return false
		}
	} else if u.long || !k.copyFrom(spans, u) {
		return false
	}
	if !k.pin.arena.HasWindows() {
		return true
	}
	var err error
	k.window, err = k.pin.arena.TakeWindow(ch.owner)
	return err == nil
}

// copyFrom makes the key one to a copy, so that its export need not wait for the peer.
func (k *issuedKey) copyFrom(spans [][]byte, u use) bool {
	_, size := bounds(k.name)
	if !k.ch.pinBounce(&k.pin, int(size), u) {
		return false
	}
	rest := k.pin.Span
	for _, span := range spans {
		rest = rest[copy(rest, span):]
	}
	k.uses = false
	k.export.Done()
	return true
}

func (k *issuedKey) giveLocked() {
	ch, slab := k.ch, k.pin.Slab()
	k.state = held
	rkey := slab.RKey()
	if w := k.window; w != nil {
		rkey, k.bind.Window, k.bind.Region = w.Key, w.Window, slab.MR
		ch.windows.Push(windowRequest{wr: verbs.SendWR{Op: verbs.OpBind, Buf: k.pin.Span, LKey: slab.LKey(), RKey: rkey, Bind: &k.bind}})
	}
	ch.tellLocked(codec.KeyMessage{Action: codec.KeyGive, ID: k.id, KeyName: k.name, RKey: rkey, Addr: k.pin.RemoteAddr()})
	if limit := ch.cfg.PeerTimeout; limit > 0 && isOffer(k.name.Handle) { // it holds pinned memory, which others may need
		k.afterLocked(limit, func(k *issuedKey) { k.recallLocked(k.ch.cfg.PeerTimeout) })
	}
}

// takeReturnLocked ignores a key that has been taken back meanwhile.
func (ch *channel) takeReturnLocked(m *codec.KeyMessage) {
	k := ch.issued[m.ID]
	if k == nil || k.state != held {
		return
	}
	ch.usable = ch.usable && m.Status != codec.ExportNoKey
	if _, size := bounds(k.name); m.Used && isOffer(k.name.Handle) {
		ch.countLocked(int(size), true)
		if k.export.notePulled(int(size)) {
			ch.pulledAt = time.Now()
		}
	}
	k.revokeLocked()
}

func (k *issuedKey) revokeLocked() {
	switch {
	case k.state != held:
	case k.window == nil:
		k.state = freeing
		go k.free()
	default:
		k.state = revoking
		k.ch.windows.Push(windowRequest{wr: verbs.SendWR{Op: verbs.OpInvalidate, RKey: k.window.Key}, done: k})
		k.ch.due.Store(true)
	}
}

// Completed implements [sendctx.Completer] for the invalidate. If that has failed, so has the link.
func (k *issuedKey) Completed(err error) {
	k.ch.mu.Lock()
	revoked := err == nil && k.state == revoking
	if revoked {
		k.state = freeing
	}
	k.ch.mu.Unlock()
	switch {
	case !revoked:
	case k.pin.Alone() && pins(k.ch.link): // too slow for a handler
		go k.free()
	default:
		k.free()
	}
}

// loseKeysLocked is called when the link is lost. Until its queue pair is gone an access may be on its way, and a freed
// key may be given out again. So the keys that work all wait for the drain.
func (ch *channel) loseKeysLocked() {
	if ch.alarm != nil {
		ch.alarm.Stop()
	}
	var working []*issuedKey
	freed := make(chan struct{})
	for _, k := range ch.issued {
		if k.works() {
			k.state = freeing
			k.lost.Store(&freed)
			working = append(working, k)
		}
	}
	if len(working) == 0 {
		return
	}
	go func() {
		defer close(freed)
		<-ch.link.Done()
		for _, k := range working {
			if k.window != nil {
				k.pin.Block.Discard(k.window)
				k.window = nil
			}
			k.free()
		}
	}()
}

// free gives up all that the key has. Its window, if any, is unbound.
func (k *issuedKey) free() {
	ch, x, block := k.ch, k.export, k.pin.Block
	if k.window != nil {
		k.window.Release()
	}
	ch.unpin(&k.pin)

	ch.mu.Lock()
	delete(ch.issued, k.id)
	if isOffer(k.name.Handle) {
		ch.offered--
	}
	ch.mu.Unlock()

	x.mu.Lock()
	k.entry.Remove()
	x.exposed = x.exposed || k.uses && block.Quarantined()
	x.mu.Unlock()
	if k.uses {
		x.Done()
	}
}
