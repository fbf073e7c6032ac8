package rpc

import (
	"net"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/rpcwire"
)

// An inlet is a peer on one wire: that wire's [rpcwire.Service]. The peer's mu guards it.
//
// A client that loses one of several links has this side retire it, and waits for the acknowledgement
// before it resends that link's calls. So a slot is never spoken for on two wires, and nothing that
// comes late is read.
type inlet struct {
	peer   *peer
	id     rpcwire.LinkID
	wire   rpcwire.ServeWire
	remote net.Addr
	retire func() // ends the wire at once, under mu; nil on a stream
}

// newInlet returns an inlet for attachLocked.
func (p *peer) newInlet(id rpcwire.LinkID) *inlet { return &inlet{peer: p, id: id} }

func (in *inlet) SlotCallLocked(x *rpcwire.Exchange, inline []byte) error {
	return in.peer.slotCallLocked(in, x, inline)
}

func (in *inlet) PlainCallLocked(x *rpcwire.Exchange, inline []byte) {
	s := in.peer.slots.anyFreeLocked()
	s.await(in, x)
	in.peer.scheduleLocked(s, inline)
}

func (in *inlet) NoticeLocked(n codec.Notice) {
	switch p := in.peer; n.Kind {
	case codec.NoticeRetire:
		id := rpcwire.LinkID(n.XID)
		if int32(id-p.left) > 0 {
			p.left = id
		}
		in.retireOthersLocked(func(other *inlet) bool { return other.id == id })
	case codec.NoticeBye: // the session ends with its last link, and a silent one would be long in going
		in.retireOthersLocked(func(*inlet) bool { return true })
	default:
		p.noticeLocked(n)
	}
}

func (in *inlet) retireOthersLocked(match func(*inlet) bool) {
	for _, other := range in.peer.inlets {
		if other != in && match(other) {
			other.retire()
		}
	}
}

// retireIfLeftLocked ends a new link whose retirement has overtaken its handshake.
func (in *inlet) retireIfLeftLocked() {
	if in.id != 0 && in.id == in.peer.left {
		in.retire()
	}
}

func (in *inlet) ExportLocked(h codec.Handle) (*rpcwire.Export, codec.ExportStatus) {
	return in.peer.identity.exports.findLocked(h)
}

func (in *inlet) FenceLocked(id rpcwire.LinkID) <-chan struct{} {
	if id == in.id { // no client asks that; its keys work as long as it can hear the answer
		return nil
	}
	return in.peer.identity.exports.fenceLocked(id)
}

func (in *inlet) AnsweredLocked(x *rpcwire.Exchange, final bool) { in.peer.answeredLocked(x, final) }

// WaryLocked holds with several wires, since an idle worker waits on only one.
func (in *inlet) WaryLocked() bool { return in.peer.pool.wary > 0 || len(in.peer.inlets) > 1 }

func (in *inlet) PolledLocked() {
	pool := &in.peer.pool
	pool.rouseLocked()
	if !pool.flushQueued {
		in.wire.PumpLocked()
	}
}

func (in *inlet) TickLocked() {
	if p := in.peer; p.pool.wire == in.wire && p.tickLocked() {
		in.wire.RequestTickLocked()
	}
}

func (in *inlet) DetachedLocked() { in.peer.detachLocked(in) }
