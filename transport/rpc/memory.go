package rpc

import (
	"sync"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/internal/fifo"
	"github.com/goxprt/xprt/internal/region"
)

// smallCall is the footprint up to which a call neither waits nor counts: the smallest block.
var smallCall = region.BlockSize(0)

// A memoryBudget bounds the memory of a server's calls.
//
// Only arguments wait for it, and they do so before they are fetched. Results are charged as they are
// made, may overshoot, and hold back further arguments: if results waited, handlers that hold arguments
// would wait for each other.
//
// Clients take turns, a call at a time. The call whose turn it is keeps all others back until it fits,
// so a large one is not starved. One client may hold three quarters, so that its slow handlers leave
// room for the rest.
//
// While nobody waits, calls take no lock.
type memoryBudget struct {
	limit     int64
	used      atomic.Int64 // by arguments and results
	arguments atomic.Int64
	waiting   atomic.Int64 // changed under mu

	mu    sync.Mutex                 // nothing is taken under it
	turns fifo.Queue[*memoryAccount] // those with calls that wait
}

// A memoryAccount is one client's part of a budget.
type memoryAccount struct {
	held atomic.Int64
	line fifo.Queue[*reservation] // guarded by the budget's mu
}

type reservationState uint8

const (
	reservationWaits reservationState = iota
	reservationGranted
	reservationOver
)

// A reservation is the memory for one call's arguments.
type reservation struct {
	account *memoryAccount
	size    int64
	granted func() // runs on a goroutine of its own, if the reservation had to wait; nil unless it went to reserve

	state reservationState // guarded by the budget's mu, if it went to reserve
}

// reserveNow grants r if nobody waits and it fits. If not, reserve must follow.
func (b *memoryBudget) reserveNow(r *reservation) bool {
	return b.waiting.Load() == 0 && b.withinShare(r) && b.take(r, false)
}

// reserve reports whether r is granted at once. Either way, release must follow.
func (b *memoryBudget) reserve(r *reservation) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if r.account.line.Len() == 0 {
		b.turns.Push(r.account)
	}
	r.account.line.Push(r)
	b.waiting.Inc()
	b.grantLocked(r)
	return r.state == reservationGranted
}

// take grants r if it fits, or if it may overshoot and results alone are within the limit.
func (b *memoryBudget) take(r *reservation, overshoot bool) bool {
	b.arguments.Add(r.size) // first, so that no other call is taken to be alone meanwhile
	for used := b.used.Load(); used+r.size <= b.limit || overshoot && used <= b.limit; used = b.used.Load() {
		if b.used.CompareAndSwap(used, used+r.size) {
			r.account.held.Add(r.size)
			r.state = reservationGranted
			return true
		}
	}
	b.arguments.Sub(r.size)
	return false
}

// release gives up r's memory or its place in line. r may be nil, or released already.
func (b *memoryBudget) release(r *reservation) {
	if r == nil {
		return
	}
	if b.end(r) == reservationGranted {
		b.giveBack(r, r.size)
	}
	b.grant()
}

// end returns the state that r was in.
func (b *memoryBudget) end(r *reservation) (was reservationState) {
	if r.granted != nil {
		b.mu.Lock()
		defer b.mu.Unlock()
	}
	if r.state == reservationWaits {
		b.waiting.Dec()
		fifo.Remove(&r.account.line, r)
		if r.account.line.Len() == 0 {
			fifo.Remove(&b.turns, r.account)
		}
	}
	was, r.state = r.state, reservationOver
	return was
}

// shrink gives back what a granted reservation, or nil, has turned out not to need.
func (b *memoryBudget) shrink(r *reservation, size int64) {
	if r != nil && size < r.size {
		b.giveBack(r, r.size-size)
		r.size = size
		b.grant()
	}
}

func (b *memoryBudget) giveBack(r *reservation, n int64) {
	r.account.held.Sub(n)
	b.used.Sub(n)
	b.arguments.Sub(n)
}

// charge counts n more bytes of results, or fewer.
func (b *memoryBudget) charge(n int64) {
	if n != 0 {
		b.used.Add(n)
		b.grant()
	}
}

// grant follows a change that may let a call in.
func (b *memoryBudget) grant() {
	if b.waiting.Load() > 0 {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.grantLocked(nil)
	}
}

// grantLocked serves those whose turn it is, while they fit. A call that is alone may overshoot, since it may
// be larger than all that will be free. It tells all but the one that is asking.
func (b *memoryBudget) grantLocked(asking *reservation) {
	for a := b.nextLocked(); a != nil && b.take(a.line.Peek(), b.arguments.Load() == 0); a = b.nextLocked() {
		r := a.line.Pop()
		fifo.Remove(&b.turns, a)
		if a.line.Len() > 0 {
			b.turns.Push(a)
		}
		b.waiting.Dec()
		if r != asking {
			go r.granted()
		}
	}
}

// nextLocked returns the first client in line that is not at its own limit, or nil.
func (b *memoryBudget) nextLocked() *memoryAccount {
	for _, a := range b.turns.All() {
		if b.withinShare(a.line.Peek()) {
			return a
		}
	}
	return nil
}

func (b *memoryBudget) withinShare(r *reservation) bool {
	held := r.account.held.Load()
	return held == 0 || held+r.size <= b.limit-b.limit/4
}

func (b *memoryBudget) usage() (used int64, waiting int) { return b.used.Load(), int(b.waiting.Load()) }
