package sendctx

import (
	"slices"
	"sync"
)

// Buffers is a stock of large send buffers that the rings of one protection domain borrow, so that
// an idle link holds none.
type Buffers struct {
	size    int
	starved func()

	mu   sync.Mutex
	free []*buffer // a stack, so that the warmest is used next
	lots []int     // buffers in each Add
}

type buffer struct {
	mem  []byte
	lkey uint32
	lot  int
}

// NewBuffers makes an empty stock of buffers of size bytes. It calls starved, which must not
// block, when a ring that holds none gets none.
func NewBuffers(size int, starved func()) *Buffers {
	return &Buffers{size: size, starved: starved}
}

// Add cuts mem, registered under lkey, into buffers. The caller frees it after Remove, or after
// every ring's last Reclaim.
func (b *Buffers) Add(mem []byte, lkey uint32) {
	b.mu.Lock()
	defer b.mu.Unlock()
	lot := make([]buffer, len(mem)/b.size)
	for i := range lot {
		lot[i] = buffer{mem: mem[i*b.size : (i+1)*b.size : (i+1)*b.size], lkey: lkey, lot: len(b.lots)}
		b.free = append(b.free, &lot[i])
	}
	b.lots = append(b.lots, len(lot))
}

// Remove takes back the memory of the latest Add that still stands, unless some of it is lent.
func (b *Buffers) Remove() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	last, home := len(b.lots)-1, 0
	for _, buf := range b.free {
		if buf.lot == last {
			home++
		}
	}
	if last < 0 || home < b.lots[last] {
		return false
	}
	b.free = slices.DeleteFunc(b.free, func(buf *buffer) bool { return buf.lot == last })
	b.lots = b.lots[:last]
	return true
}

// get lends a buffer to a ring that holds some already. The more it holds, the more it must leave,
// so that a few dead peers cannot take all.
func (b *Buffers) get(held int) *buffer {
	b.mu.Lock()
	n := len(b.free)
	if n <= held/4 {
		b.mu.Unlock()
		if held == 0 {
			b.starved()
		}
		return nil
	}
	buf := b.free[n-1]
	b.free = b.free[:n-1]
	b.mu.Unlock()
	return buf
}

func (b *Buffers) put(buf *buffer) {
	b.mu.Lock()
	b.free = append(b.free, buf)
	b.mu.Unlock()
}
