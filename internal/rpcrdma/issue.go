package rpcrdma

import (
	"errors"
	"maps"
	"slices"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/internal/rpcwire"
	"github.com/goxprt/xprt/verbs"
)

const (
	// RecallGrace is how long a client has to return a key, before its link is dropped to the same effect.
	RecallGrace = time.Second
	// MaxKeys is how many keys a client holds on one link. A server allows as many again that it is revoking.
	MaxKeys = 4096
	// maxTwins is how many keys an export has on one link: the one that is held, and those being revoked.
	maxTwins = 4
	// maxWindow is the most that every device binds a window to: mlx5 takes no more.
	maxWindow = 1 << 31
)

var errRecall = errors.New("the client did not return the key of a closed export in time")

// A keyIssuer is a server's keys to exports on one link. The channel's lock guards it.
type keyIssuer struct {
	ch       *ServerChannel
	control  *control
	byTicket map[uint32]*issuedKey // those that the client has asked for and not returned
	live     int                   // those, and the ones that are being revoked
	revoked  chan struct{}         // closed when the last has gone; nil unless a fence waits for that
	fences   map[uint32]bool       // that the client waits for, by link
}

// An issuedKey opens one export on one link: by a window, or else by a registration of its own. A goroutine
// makes it, the client holds it, and another goroutine revokes it. It is the export's [rpcwire.Key].
type issuedKey struct {
	issuer *keyIssuer
	ticket uint32
	export *rpcwire.Export

	// Guarded by the channel's lock.
	held    bool        // by the client; before that and after it, a goroutine owns the rest
	closing bool        // its export is
	recall  *time.Timer // nil unless it was held then

	arena  *region.Arena // held while the claim is kept
	claim  region.Claim
	window *region.Window
	bind   verbs.Bind
	state  atomic.Uint32 // a windowState
	signal link.Signal
}

func (s *keyIssuer) heed(n codec.KeyNotice) error {
	k := s.byTicket[n.Ticket]
	switch {
	case s.control.keys.Len() > 4*MaxKeys:
		return rpcwire.ProtocolError("it asks for keys and takes no answers")
	case n.Kind == codec.NoticeFence:
		return s.fence(n.Ticket)
	case n.Kind == codec.NoticeAskKey && k == nil:
		s.ask(n.Ticket, n.Handle)
	case n.Kind == codec.NoticeReturnKey && k != nil && k.held:
		delete(s.byTicket, k.ticket)
		go k.revoke()
	default:
		return rpcwire.ProtocolError("the notice %d about the key %d is out of turn", n.Kind, n.Ticket)
	}
	return nil
}

func (s *keyIssuer) ask(ticket uint32, h codec.Handle) {
	export, status := s.ch.service.ExportLocked(h)
	if status == codec.ExportOK && (s.live >= 2*MaxKeys || s.keysTo(export) >= maxTwins) {
		status = codec.ExportNoKey
	}
	if status != codec.ExportOK {
		s.deny(ticket, status)
		return
	}
	if s.byTicket == nil {
		s.byTicket = make(map[uint32]*issuedKey)
	}
	k := &issuedKey{issuer: s, ticket: ticket, export: export}
	s.byTicket[ticket] = k
	s.live++
	export.Keys = append(export.Keys, k)
	export.Users.Add(1)
	go k.issue()
}

func (s *keyIssuer) keysTo(export *rpcwire.Export) (n int) {
	for _, k := range export.Keys {
		if k.(*issuedKey).issuer == s {
			n++
		}
	}
	return n
}

func (s *keyIssuer) deny(ticket uint32, status codec.ExportStatus) {
	s.control.tellKey(codec.KeyNotice{Kind: codec.NoticeKey, Ticket: ticket, Status: status})
}

// closeLocked revokes the keys that the client held. They all wait for the same drain.
func (s *keyIssuer) closeLocked() {
	held := slices.DeleteFunc(slices.Collect(maps.Values(s.byTicket)), func(k *issuedKey) bool { return !k.held })
	s.byTicket = nil
	if len(held) == 0 {
		return
	}
	go func() {
		for _, k := range held {
			k.revoke()
		}
	}()
}

// issue makes the key and gives it to the client, or says why not.
func (k *issuedKey) issue() {
	s, ch := k.issuer, k.issuer.ch
	status := codec.ExportOK
	if k.prepare() != nil {
		status = codec.ExportNoKey
	}
	ch.mu.Lock()
	if k.closing || ch.state == closed {
		status = codec.ExportClosed
	}
	if status == codec.ExportOK {
		k.handOverLocked()
	} else {
		delete(s.byTicket, k.ticket)
		s.deny(k.ticket, status)
	}
	ch.PumpLocked()
	ch.mu.Unlock()
	if status != codec.ExportOK {
		k.free()
	}
}

// prepare registers the memory if need be, and finds a window.
func (k *issuedKey) prepare() (err error) {
	arena := k.issuer.ch.holdArena()
	if arena == nil {
		return region.ErrStopped
	}
	k.bind.Access = verbs.AccessRemoteRead
	if k.export.Handle.Writable {
		k.bind.Access |= verbs.AccessRemoteWrite
	}
	k.claim = region.Claim{Block: &k.export.Buffer.Block, Span: k.export.Mem}
	if !arena.HasWindows() || k.export.Handle.Size > maxWindow {
		k.claim.Remote = k.bind.Access
	}
	if err := arena.Keep(&k.claim); err != nil {
		k.issuer.ch.memory.Release()
		return err
	}
	k.arena = arena
	if k.claim.Remote == 0 {
		k.window, err = arena.TakeWindow(k.issuer.ch.session.Serial())
	}
	return err
}

func (k *issuedKey) handOverLocked() {
	k.held = true
	if k.window != nil {
		k.issuer.ch.bindLocked(k.window, &k.claim, &k.bind)
	}
	k.issuer.control.tellKey(codec.KeyNotice{
		Kind: codec.NoticeKey, Ticket: k.ticket, Key: remoteKey(&k.claim, k.window), Addr: k.claim.RemoteAddr(),
	})
}

// RecallLocked implements [rpcwire.Key].
func (k *issuedKey) RecallLocked() {
	s, l := k.issuer, k.issuer.ch.link
	k.closing = true
	if !k.held || !slices.Contains(k.export.Keys, rpcwire.Key(k)) { // it is still being made, or has been freed
		return
	}
	k.recall = time.AfterFunc(RecallGrace, func() { l.Fail(errRecall) })
	if s.byTicket[k.ticket] == k {
		s.control.tellKey(codec.KeyNotice{Kind: codec.NoticeRecallKey, Ticket: k.ticket})
		s.ch.PumpLocked()
	}
}

// revoke ends a key that the client has returned, or whose channel is closed.
func (k *issuedKey) revoke() {
	l := k.issuer.ch.link
	k.invalidate()
	if k.state.Load() == revoking {
		// Polling here would leave the CQ unarmed for a goroutine that never comes back.
		k.issuer.ch.Sleep(&k.signal, l.Done())
	}
	if k.state.Load() != revoked {
		// Until the queue pair is gone an access may be on its way, and a freed key may be given out again.
		<-l.Done()
		if k.window != nil {
			k.claim.Block.Discard(k.window)
			k.window = nil
		}
	}
	k.free()
}

func (k *issuedKey) invalidate() {
	ch := k.issuer.ch
	ch.mu.Lock()
	defer ch.mu.Unlock()
	switch {
	case ch.state == closed:
		k.state.Store(flushed)
	case k.window == nil:
		k.state.Store(revoked) // by free
	default:
		k.state.Store(revoking)
		ch.invalidateLocked(k.window, k)
		ch.PumpLocked()
	}
}

// Completed implements [sendctx.Completer] for the invalidate.
func (k *issuedKey) Completed(err error) {
	k.state.Store(afterInvalidate(err))
	k.signal.Notify()
}

// free gives up all that the key has. Its window, if any, is unbound.
func (k *issuedKey) free() {
	if k.arena != nil {
		if k.window != nil {
			k.window.Release()
		}
		k.arena.Unkeep(&k.claim)
		k.issuer.ch.memory.Release()
	}
	ch, export := k.issuer.ch, k.export
	ch.mu.Lock()
	defer ch.mu.Unlock()
	if k.recall != nil {
		k.recall.Stop()
	}
	s := k.issuer
	s.live--
	if s.live == 0 && s.revoked != nil {
		close(s.revoked)
		s.revoked = nil
	}
	export.Keys = slices.DeleteFunc(export.Keys, func(other rpcwire.Key) bool { return other == k })
	export.Users.Done()
}
