package rpcrdma

import (
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/sendctx"
	"github.com/goxprt/xprt/verbs"
)

// A windowState says how far some windows have come.
type windowState = uint32

const (
	unbound  windowState = iota // nothing is posted
	bound                       // the binds are queued or posted
	revoking                    // and so are the invalidates
	revoked                     // they succeeded
	flushed                     // they did not: only the end of the link revokes the memory
)

// afterInvalidate returns the state that follows the completion of the last invalidate.
func afterInvalidate(err error) windowState {
	if err != nil {
		return flushed
	}
	return revoked
}

// A windowRequest is a bind or an invalidate that waits to be posted. It goes ahead of all
// messages, so a window is bound before the peer hears of it.
type windowRequest struct {
	wr   verbs.SendWR
	done sendctx.Completer
}

// bindLocked queues the bind of w to a pinned claim. bind has the access, and stays in place until it is posted.
func (ch *channel) bindLocked(w *region.Window, claim *region.Claim, bind *verbs.Bind) {
	bind.Window, bind.Region = w.Window, claim.Slab().MR
	wr := verbs.SendWR{Op: verbs.OpBind, Buf: claim.Span, LKey: claim.Slab().LKey(), RKey: w.Key, Bind: bind}
	ch.windows.Push(windowRequest{wr: wr})
}

// invalidateLocked queues the invalidate of w. done may be nil.
func (ch *channel) invalidateLocked(w *region.Window, done sendctx.Completer) {
	ch.windows.Push(windowRequest{wr: verbs.SendWR{Op: verbs.OpInvalidate, RKey: w.Key}, done: done})
}

func (ch *channel) addWindowRequest(batch *sendctx.Ring) {
	next := ch.windows.Pop()
	batch.Add(next.wr, next.done)
}

// remoteKey returns the key to a pinned claim: that of w, or of its registration if w is nil.
func remoteKey(claim *region.Claim, w *region.Window) uint32 {
	if w != nil {
		return w.Key
	}
	return claim.Slab().RKey()
}
