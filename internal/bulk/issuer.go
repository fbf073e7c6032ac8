package bulk

import (
	"errors"
	"slices"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/sendctx"
	"github.com/goxprt/xprt/verbs"
)

// maxKeysPerSegment is how many keys a segment has on one link: the one that is held, and those being revoked.
const maxKeysPerSegment = 4

var errRecall = errors.New("the peer did not let go of a key in time")

// An issuer is the keys that this side has made on one link, until they are freed.
type issuer struct {
	issued     map[uint32]*issuedKey
	perSegment map[codec.KeyName]int
	lastID     uint32
	offered    int       // how many of the keys are to offers
	pulledAt   time.Time // when the peer last got further with one of those
}

// An issuedKey opens one segment on one link: by a window, or for a trusted peer by a registration of its own.
type issuedKey struct {
	ch     *channel
	id     uint32
	name   codec.KeyName
	export *Export
	lost   atomic.Pointer[chan struct{}] // set when its link is lost while it works; closed when it is freed

	// Guarded by the endpoint's mu.
	state    keyState
	recalled bool
	timer    *time.Timer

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
	case !ch.usable, len(ch.issued) >= 2*MaxKeys, ch.perSegment[name] >= maxKeysPerSegment:
		return nil, codec.ExportNoKey
	case ch.issued == nil:
		ch.issued, ch.perSegment = make(map[uint32]*issuedKey), make(map[codec.KeyName]int)
	}
	for ch.lastID++; ch.issued[ch.lastID] != nil; {
		ch.lastID++
	}
	k := &issuedKey{ch: ch, id: ch.lastID, name: name, export: x, uses: true}
	ch.issued[k.id] = k
	ch.perSegment[name]++
	if isOffer(name.Handle) {
		ch.offered++
	}
	x.keys = append(x.keys, k)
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
	ch, spans := k.ch, k.export.spans(k.name)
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
		k.timer = time.AfterFunc(limit, func() { k.recall(limit) })
	}
}

// recall asks for the key back. The peer has the time grace to return it.
func (k *issuedKey) recall(grace time.Duration) {
	k.ch.mu.Lock()
	defer k.ch.unlockAndPost()
	k.recallLocked(grace)
}

func (k *issuedKey) recallLocked(grace time.Duration) {
	first := !k.recalled
	k.recalled = true
	if k.state != held && k.state != revoking {
		return
	}
	if first && k.state == held {
		k.ch.tellLocked(codec.KeyMessage{Action: codec.KeyRecall, ID: k.id, KeyName: k.name})
	}
	k.afterLocked(grace, k.takeBack)
}

func (k *issuedKey) afterLocked(d time.Duration, f func()) {
	if k.timer != nil {
		k.timer.Stop()
	}
	k.timer = time.AfterFunc(d, f)
}

// takeBack ends a key that the peer has kept for too long. A window's key may be given out again, so a peer that
// could still want what this one opens must lose its link. Nobody wants a closed offer.
func (k *issuedKey) takeBack() {
	ch := k.ch
	ch.mu.Lock()
	defer ch.unlockAndPost()
	left := ch.cfg.PeerTimeout - time.Since(ch.pulledAt)
	switch withdrawn := isOffer(k.name.Handle) && ch.offers[k.name.Handle.Serial] != k.export; {
	case k.state == freeing:
	case isOffer(k.name.Handle) && !withdrawn && left > 0: // its Reads may be queued behind others
		k.afterLocked(left, k.takeBack)
	case !withdrawn:
		ch.link.Fail(errRecall)
	default:
		k.revokeLocked()
		k.afterLocked(RecallGrace, k.dropLink)
	}
}

func (k *issuedKey) dropLink() {
	k.ch.mu.Lock()
	defer k.ch.mu.Unlock()
	if k.state != freeing {
		k.ch.link.Fail(errRecall)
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
	var working []*issuedKey
	freed := make(chan struct{})
	for _, k := range ch.issued {
		if k.state == held || k.state == revoking {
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
	if k.timer != nil {
		k.timer.Stop()
	}
	delete(ch.issued, k.id)
	if ch.perSegment[k.name]--; ch.perSegment[k.name] == 0 {
		delete(ch.perSegment, k.name)
	}
	if isOffer(k.name.Handle) {
		ch.offered--
	}
	ch.mu.Unlock()

	x.mu.Lock()
	x.keys = slices.DeleteFunc(x.keys, func(other *issuedKey) bool { return other == k })
	x.exposed = x.exposed || k.uses && block.Quarantined()
	x.mu.Unlock()
	if k.uses {
		x.Done()
	}
}
