package rpc

import (
	"encoding/binary"
	"sync"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/wire"
)

// An invocation is all that a handler is given pointers to, in one allocation. It is never reused,
// so a pointer that outlives the handler still leads to that handler's own call.
type invocation struct {
	ctx     wire.Context
	request Request
	reply   Reply

	// mu is held throughout each method of the Reply. It comes before all other locks.
	mu    sync.Mutex
	draft *draft // on links; nil outside the handler

	// On other wires.
	peer     *Peer
	landing  *landing       // nil unless the call's Data has a Placer
	in       *wire.Incoming // nil after the handler; guarded by mu, as are the rest
	err      error          // the first of the Reply's
	released bool
}

// A credential is the memory behind a [Request].Auth.
type credential struct {
	auth   AuthSys
	groups [codec.MaxGroups]uint32
}

// flavorOffset is where the credential starts in an RPC call.
const flavorOffset = 24

// newInvocation returns the invocation for a call that starts with inline. If that shows an AUTH_SYS
// credential, the same allocation has room for it.
func newInvocation(inline []byte) (*invocation, *credential) {
	if len(inline) < flavorOffset+4 || binary.BigEndian.Uint32(inline[flavorOffset:]) != codec.AuthSys {
		return new(invocation), nil
	}
	both := new(struct {
		invocation
		credential
	})
	return &both.invocation, &both.credential
}

// open lets the Reply write to d. The handler has not started.
func (v *invocation) open(d *draft) {
	v.draft, v.reply.call = d, v
}

// seal cuts the Reply and the Request off from memory that later calls will use. It waits for a
// method of the Reply that another goroutine is in.
func (v *invocation) seal() {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.draft = nil
	// Not nil: a reader that races with this could pair a nil pointer with the old length.
	v.request.Args, v.request.Data = v.request.Args[:0:0], v.request.Data[:0:0]
}
