package rpc

import (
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
	peer    *Peer
	landing *landing    // nil unless the call's Data has a Placer
	caller  *credential // room for the Request's Auth, or nil

	// mu is held throughout each method of the Reply. It comes before all other locks.
	mu       sync.Mutex
	in       *wire.Incoming // nil after the handler
	err      error          // the first of the Reply's
	released bool
}

// A credential is the memory behind a [Request].Auth.
type credential struct {
	auth   AuthSys
	groups [codec.MaxGroups]uint32
}

// newInvocation has room for a credential in the same allocation if p has ever sent one.
func (p *Peer) newInvocation(in *wire.Incoming) (v *invocation) {
	if p.machine.Load() == nil {
		v = new(invocation)
	} else {
		both := new(struct {
			invocation
			credential
		})
		v, both.caller = &both.invocation, &both.credential
	}
	v.in, v.peer, v.request.call, v.reply.call = in, p, v, v
	return v
}

// authenticate decodes the call's credential. It returns nil for AUTH_NONE.
func (v *invocation) authenticate(flavor uint32, body []byte) (*AuthSys, error) {
	switch {
	case flavor == codec.AuthNone:
		return nil, nil
	case flavor != codec.AuthSys:
		return nil, AuthRejectedCredential
	case v.caller == nil:
		v.caller = new(credential)
	}
	sys := codec.SysCredential{Groups: v.caller.groups[:0]}
	if sys.Parse(body) != nil {
		return nil, AuthBadCredential
	}
	machine := v.peer.machine.Load()
	if machine == nil || *machine != string(sys.Machine) { // mostly the same, and comparing does not allocate
		machine = new(string(sys.Machine))
		v.peer.machine.Store(machine)
	}
	v.caller.auth = AuthSys{Machine: *machine, UID: sys.UID, GID: sys.GID, Groups: sys.Groups}
	return &v.caller.auth, nil
}
