package rpc

import (
	"sync"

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
type memoryBudget struct {
	limit int64

	mu        sync.Mutex // nothing is taken under it
	arguments int64
	results   int64
	waiting   int
	turns     fifo.Queue[*memoryAccount] // those with calls that wait
}

// A memoryAccount is one client's part of a budget, whose mu guards it.
type memoryAccount struct {
	held int64
	line fifo.Queue[*reservation]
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
	granted func() // runs on a goroutine of its own, if the reservation had to wait

	state reservationState // guarded by the budget's mu
}

// reserve reports whether r is granted at once. Either way, release must follow.
func (b *memoryBudget) reserve(r *reservation) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if r.account.line.Len() == 0 {
		b.turns.Push(r.account)
	}
	r.account.line.Push(r)
	b.waiting++
	b.grantLocked(r)
	return r.state == reservationGranted
}

// release gives up r's memory or its place in line. r may be nil, or released already.
func (b *memoryBudget) release(r *reservation) {
	if r == nil {
		return
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	switch r.state {
	case reservationWaits:
		b.waiting--
		fifo.Remove(&r.account.line, r)
		if r.account.line.Len() == 0 {
			fifo.Remove(&b.turns, r.account)
		}
	case reservationGranted:
		b.arguments -= r.size
		r.account.held -= r.size
	}
	r.state = reservationOver
	b.grantLocked(nil)
}

// shrink gives back what a granted reservation, or nil, has turned out not to need.
func (b *memoryBudget) shrink(r *reservation, size int64) {
	if r == nil || size >= r.size {
		return
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.arguments -= r.size - size
	r.account.held -= r.size - size
	r.size = size
	b.grantLocked(nil)
}

// charge counts n more bytes of results, or fewer.
func (b *memoryBudget) charge(n int64) {
	if n == 0 {
		return
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.results += n
	b.grantLocked(nil)
}

// grantLocked serves those whose turn it is, while they fit. It tells all but the one that is asking.
func (b *memoryBudget) grantLocked(asking *reservation) {
	for a := b.nextLocked(); a != nil && b.fitsLocked(a.line.Peek().size); a = b.nextLocked() {
		r := a.line.Pop()
		fifo.Remove(&b.turns, a)
		if a.line.Len() > 0 {
			b.turns.Push(a)
		}
		b.waiting--
		b.arguments += r.size
		a.held += r.size
		r.state = reservationGranted
		if r != asking {
			go r.granted()
		}
	}
}

// nextLocked returns the first client in line that is not at its own limit, or nil.
func (b *memoryBudget) nextLocked() *memoryAccount {
	for _, a := range b.turns.All() {
		if a.held == 0 || a.held+a.line.Peek().size <= b.limit-b.limit/4 {
			return a
		}
	}
	return nil
}

// fitsLocked lets a call that is alone overshoot, since it may be larger than all that will be free.
func (b *memoryBudget) fitsLocked(size int64) bool {
	return b.arguments+b.results+size <= b.limit || b.arguments == 0 && b.results <= b.limit
}

func (b *memoryBudget) usage() (used int64, waiting int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.arguments + b.results, b.waiting
}
