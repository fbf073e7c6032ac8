package rpc

import (
	"sync"

	"github.com/goxprt/xprt/internal/wire"
)

// An invocation is all that a handler is given pointers to, in one allocation. It is never reused,
// so a pointer that outlives the handler still leads to that handler's own call.
type invocation struct {
	ctx     wire.Context
	request Request
	reply   Reply
	peer    *Peer
	landing *landing // nil unless the call's Data has a Placer

	// mu is held throughout each method of the Reply. It comes before all other locks.
	mu       sync.Mutex
	in       *wire.Incoming // nil after the handler
	err      error          // the first of the Reply's
	released bool
}
