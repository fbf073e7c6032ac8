package region

import (
	"slices"
	"sync"

	"go.uber.org/atomic"
)

const (
	// freeListCount is how many free lists an arena has. Peers are spread over them, so that they seldom share a lock.
	freeListCount = 64
	// searchDepth is how far down a free list a peer looks for a block that needs no clearing.
	searchDepth = 16
)

// A freeList has the free blocks and windows that some peers have left.
type freeList struct {
	blocks atomic.Int32 // how many are in free, to skip an empty list without its lock

	mu      sync.Mutex // nothing is taken under it
	closed  bool
	free    map[kind][]*Block // the most recently used is last
	windows []*Window
	wanted  bool // a window has been asked for since the last trim

	_ [64]byte // keeps neighbours off each other's cache line
}

// Blocks of one kind can stand in for each other.
type kind struct {
	size  int
	local bool
}

func kindOf(n int, local bool) kind { return kind{size: int(blockSize(int64(n))), local: local} }

func (a *Arena) freeListOf(owner uint64) *freeList { return &a.freeLists[owner%freeListCount] }

// take returns a free block, if possible one of owner's; or nil.
func (s *freeList) take(k kind, owner uint64) *Block {
	if s.blocks.Load() == 0 {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	free := s.free[k]
	if len(free) == 0 {
		return nil
	}
	pick := len(free) - 1
	for i := pick; i >= max(0, len(free)-searchDepth); i-- {
		if free[i].owner == owner {
			pick = i
			break
		}
	}
	b := free[pick]
	s.free[k] = slices.Delete(free, pick, pick+1)
	s.blocks.Dec()
	b.idle.Store(0)
	return b
}

// put reports whether the free list has taken b.
func (s *freeList) put(b *Block) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return false
	}
	if s.free == nil {
		s.free = make(map[kind][]*Block)
	}
	b.idle.Store(1)
	k := kind{size: len(b.mem), local: b.local}
	s.free[k] = append(s.free[k], b)
	s.blocks.Inc()
	return true
}

// sweepBlocks returns the blocks that have been free for idleTrims, or all if the free list is closing.
func (s *freeList) sweepBlocks(closing bool) (gone []*Block) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for k, free := range s.free {
		for i, b := range free {
			if b.idle.Inc() > 1+idleTrims || closing {
				gone, free[i] = append(gone, b), nil
				s.blocks.Dec()
			}
		}
		s.free[k] = slices.DeleteFunc(free, func(b *Block) bool { return b == nil })
	}
	return gone
}

// sweepWindows returns the windows if none has been asked for lately, or the free list is closing.
func (s *freeList) sweepWindows(closing bool) (idle []*Window) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if closing || !s.wanted {
		idle, s.windows = s.windows, nil
	}
	s.wanted, s.closed = false, s.closed || closing
	return idle
}
