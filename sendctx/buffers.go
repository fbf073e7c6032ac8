package sendctx

import (
	"runtime"
	"slices"
	"sync"

	"go.uber.org/atomic"
)

// Buffers is a stock of large send buffers that the rings of one protection domain borrow, so that
// an idle link holds none.
//
// The free ones lie on a shelf for each processor. A ring uses one shelf, and turns to the others
// only when that runs low, so in a steady state the rings of different shelves share nothing.
type Buffers struct {
	size    int
	starved func()
	shelves []shelf
	rings   atomic.Uint32 // counted to spread them over the shelves

	mu   sync.Mutex // held while buffers change shelves, and taken before a shelf's
	lots []int      // buffers in each Add
}

type shelf struct {
	stock *Buffers
	count atomic.Int32 // of free, for a look without the lock

	mu   sync.Mutex
	free []*Buffer // a stack, so that the warmest is used next
	_    [64]byte  // keeps shelves out of each other's cache lines
}

// A Buffer is one of a stock's.
type Buffer struct {
	mem  []byte
	lkey uint32
	lot  int
	home *shelf // that lent it
}

// Bytes returns the buffer's memory.
func (b *Buffer) Bytes() []byte { return b.mem }

// LKey returns the key of that memory.
func (b *Buffer) LKey() uint32 { return b.lkey }

// Return ends a [Ring.Borrow]. The device must be done with the buffer.
func (b *Buffer) Return() { b.home.put(b) }

// NewBuffers makes an empty stock of buffers of size bytes. It calls starved, which must not
// block, when a ring that holds none gets none.
func NewBuffers(size int, starved func()) *Buffers {
	b := &Buffers{size: size, starved: starved, shelves: make([]shelf, runtime.GOMAXPROCS(0))}
	for i := range b.shelves {
		b.shelves[i].stock = b
	}
	return b
}

// Add cuts mem, registered under lkey, into buffers. The caller frees it after Remove, or after
// every ring's last Reclaim and every Return.
func (b *Buffers) Add(mem []byte, lkey uint32) {
	b.mu.Lock()
	defer b.mu.Unlock()
	lot := make([]Buffer, len(mem)/b.size)
	for i := range lot {
		lot[i] = Buffer{mem: mem[i*b.size : (i+1)*b.size : (i+1)*b.size], lkey: lkey, lot: len(b.lots)}
		b.shelves[0].put(&lot[i])
	}
	b.lots = append(b.lots, len(lot))
}

// Remove takes back the memory of the latest Add that still stands, unless some of it is lent.
func (b *Buffers) Remove() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	last, home := len(b.lots)-1, 0
	for i := range b.shelves {
		s := &b.shelves[i]
		s.mu.Lock()
		defer s.mu.Unlock()
		for _, buf := range s.free {
			if buf.lot == last {
				home++
			}
		}
	}
	if last < 0 || home < b.lots[last] {
		return false
	}
	for i := range b.shelves {
		s := &b.shelves[i]
		s.free = slices.DeleteFunc(s.free, func(buf *Buffer) bool { return buf.lot == last })
		s.count.Store(int32(len(s.free)))
	}
	b.lots = b.lots[:last]
	return true
}

func (b *Buffers) nextShelf() *shelf { return &b.shelves[b.rings.Inc()%uint32(len(b.shelves))] }

// restock moves buffers from other shelves to s until it has want of them, unless the whole stock has fewer.
func (b *Buffers) restock(s *shelf, want int) bool {
	total := 0
	for i := range b.shelves {
		total += int(b.shelves[i].count.Load())
	}
	if total < want {
		return false
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	for i := range b.shelves {
		other := &b.shelves[i]
		for other != s && other.count.Load() > 0 && int(s.count.Load()) < want {
			if buf := other.take(0); buf != nil {
				s.put(buf)
			}
		}
	}
	return true
}

// get lends a buffer if that leaves the stock with spare of them.
func (s *shelf) get(spare int) *Buffer {
	for {
		if buf := s.take(spare); buf != nil {
			return buf
		}
		if !s.stock.restock(s, spare+1) {
			return nil
		}
	}
}

func (s *shelf) take(spare int) *Buffer {
	s.mu.Lock()
	defer s.mu.Unlock()
	n := len(s.free) - 1
	if n < spare {
		return nil
	}
	buf := s.free[n]
	buf.home, s.free = s, s.free[:n]
	s.count.Store(int32(n))
	return buf
}

func (s *shelf) put(buf *Buffer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.free = append(s.free, buf)
	s.count.Store(int32(len(s.free)))
}
