package sendctx

import (
	"runtime"
	"slices"
	"sync"

	"go.uber.org/atomic"
)

// Buffers is a pool of buffers that the links of one protection domain borrow, so that an idle link holds none.
//
// The free list has a shard for each processor. A ring uses one shard, and takes from the others only when that runs
// low, so in a steady state the rings of different shards share nothing.
type Buffers struct {
	size    int
	starved func()
	shards  []shard
	rings   atomic.Uint32 // counted to spread them over the shards

	mu    sync.Mutex     // taken before a shard's
	added map[uint32]int // how many buffers were added under each key
}

type shard struct {
	pool  *Buffers
	index int
	count atomic.Int32 // len(free), to be read without the lock

	mu   sync.Mutex
	free []*Buffer // a stack, so that the buffer most likely to be in the cache is used next
	_    [64]byte  // keeps shards out of each other's cache lines
}

// A Buffer is one of the [Buffers] of a pool.
type Buffer struct {
	mem  []byte
	lkey uint32
	home *shard // the shard that it was taken from, and returns to
}

// Bytes returns the buffer's memory.
func (b *Buffer) Bytes() []byte { return b.mem }

// LKey returns the key of that memory.
func (b *Buffer) LKey() uint32 { return b.lkey }

// Return ends a [Ring.Take] or a [Buffers.Take]. The device must be done with the buffer.
func (b *Buffer) Return() { b.home.put(b) }

// NewBuffers makes an empty pool of buffers of size bytes. It calls starved, which must not
// block, when a Stage or a Take gets none, or a Take finds few.
func NewBuffers(size int, starved func()) *Buffers {
	b := &Buffers{size: size, starved: starved, added: make(map[uint32]int), shards: make([]shard, runtime.GOMAXPROCS(0))}
	for i := range b.shards {
		b.shards[i].pool, b.shards[i].index = b, i
	}
	return b
}

// Add cuts mem, registered under lkey, into buffers. The caller frees it after Remove, or after
// every ring's last Reclaim and every Return.
func (b *Buffers) Add(mem []byte, lkey uint32) {
	b.mu.Lock()
	defer b.mu.Unlock()
	added := make([]Buffer, len(mem)/b.size)
	for i := range added {
		added[i] = Buffer{mem: mem[i*b.size : (i+1)*b.size : (i+1)*b.size], lkey: lkey}
		b.shards[0].put(&added[i])
	}
	b.added[lkey] += len(added)
}

// Remove takes back the memory that was added under lkey, unless some of it is lent.
func (b *Buffers) Remove(lkey uint32) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	free := 0
	for i := range b.shards {
		s := &b.shards[i]
		s.mu.Lock()
		defer s.mu.Unlock()
		for _, buf := range s.free {
			if buf.lkey == lkey {
				free++
			}
		}
	}
	if free == 0 || free < b.added[lkey] {
		return false
	}
	for i := range b.shards {
		s := &b.shards[i]
		s.free = slices.DeleteFunc(s.free, func(buf *Buffer) bool { return buf.lkey == lkey })
		s.count.Store(int32(len(s.free)))
	}
	delete(b.added, lkey)
	return true
}

// Take lends a buffer for a use other than a ring's sends, or returns nil if none is free.
func (b *Buffers) Take() *Buffer {
	buf := b.shards[0].get(0)
	if buf == nil {
		b.starved()
	}
	return buf
}

func (b *Buffers) nextShard() *shard { return &b.shards[b.rings.Inc()%uint32(len(b.shards))] }

// count returns about how many buffers are free.
func (b *Buffers) count() (free int) {
	for i := range b.shards {
		free += int(b.shards[i].count.Load())
	}
	return free
}

// gather moves buffers to s until it has want, and reports whether it has. It leaves spare on each other shard.
func (b *Buffers) gather(s *shard, want, spare int) bool {
	for i := 1; i < len(b.shards); i++ {
		other := &b.shards[(s.index+i)%len(b.shards)]
		for int(other.count.Load()) > spare && int(s.count.Load()) < want {
			if buf := other.take(spare); buf != nil {
				s.put(buf)
			}
		}
	}
	return int(s.count.Load()) >= want
}

// get lends a buffer if that leaves the pool with spare of them.
func (s *shard) get(spare int) *Buffer {
	for {
		if buf := s.take(spare); buf != nil {
			return buf
		}
		if s.pool.count() <= spare {
			return nil
		}
		s.pool.gather(s, spare+1, 0)
	}
}

func (s *shard) take(spare int) *Buffer {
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

func (s *shard) put(buf *Buffer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.free = append(s.free, buf)
	s.count.Store(int32(len(s.free)))
}
