package bulk

import (
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/verbs"
)

// minInPlace is the size from which the software device works on ordinary memory where it is. Less is cheap to copy,
// and its user then never has to wait for the device.
const minInPlace = 64 << 10

// A pin is registered memory: a user's own, or a block that data is copied through.
type pin struct {
	region.Area
	arena   *region.Arena // held until unpin; nil if there is nothing to undo
	bounced bool
}

// A use says what the device is to do with a pin.
type use struct {
	target bool         // Reads fill it
	remote verbs.Access // the peer's rights through a key
	long   bool         // the peer may keep that for any time
}

// reaches reports whether the device can work on p where it is. b holds p, or is nil.
func (ch *channel) reaches(p []byte, b *region.Buffer) bool {
	return b != nil || !pins(ch.link) && len(p) >= minInPlace
}

// pinOwn registers p, for which reaches holds.
func (ch *channel) pinOwn(into *pin, p []byte, b *region.Buffer, u use) bool {
	arena := ch.memory.Hold()
	if arena == nil {
		return false
	}
	*into = pin{arena: arena}
	if b == nil {
		into.Area = region.Plain(p)
	} else {
		leaks := u.remote != 0 && ch.link.Domain().Attr.LooseWindows // the key opens the whole of its registration
		into.Area = region.Area{Block: &b.Block, Span: p, Apart: leaks && len(p) < len(b.Block.Bytes())}
	}
	return ch.keep(into, u)
}

// pinBounce registers a block of n bytes. It holds nothing but this peer's data, so a key may open all of it.
func (ch *channel) pinBounce(into *pin, n int, u use) bool {
	if !ch.cfg.Account.TryTake(n) {
		return false
	}
	if arena := ch.memory.Hold(); arena != nil {
		get := arena.Get
		if u.remote == 0 && arena.HasWindows() { // it takes no window, so the device may reorder its accesses
			get = arena.GetLocal
		}
		if block, err := get(n, ch.owner); err == nil {
			*into = pin{arena: arena, Area: region.Area{Block: block, Span: block.Bytes()[:n]}, bounced: true}
			return ch.keep(into, u)
		}
		ch.memory.Release()
	}
	ch.cfg.Account.Give(n)
	return false
}

func (ch *channel) keep(p *pin, u use) bool {
	switch {
	case p.arena.HasWindows():
	case u.target:
		p.Remote = verbs.AccessReadTarget
	default:
		p.Remote = u.remote
	}
	if p.arena.TryPin(&p.Area, u.long) != nil {
		ch.release(p)
		return false
	}
	return true
}

// unpin gives up a pin that the device has done with, or none.
func (ch *channel) unpin(p *pin) {
	if p.arena != nil {
		p.arena.Release(&p.Area)
		ch.release(p)
	}
}

func (ch *channel) release(p *pin) {
	if p.bounced {
		p.Block.Release()
		ch.cfg.Account.Give(len(p.Span))
	}
	ch.memory.Release()
	*p = pin{}
}
