package region

import (
	"slices"
	"sync"

	"go.uber.org/atomic"
)

const (
	// shelfCount is how many shelves an arena has. Sessions are spread over them by their serial.
	shelfCount = 64
	// ownReach is how far down a shelf a session looks for a block that needs no clearing.
	ownReach = 16
)

// A shelf has the free blocks and windows that some sessions have left.
type shelf struct {
	blocks atomic.Int32 // in free

	mu      sync.Mutex // nothing is taken under it
	closed  bool
	free    map[kind][]*Block // the warmest last
	windows []*Window
	lent    bool // a window, since the last trim

	_ [64]byte // keeps neighbours off each other's cache line
}

// A kind is what blocks have in common that can stand in for each other.
type kind struct {
	size  int
	local bool
}

func kindOf(n int, local bool) kind { return kind{size: int(blockSize(int64(n))), local: local} }

func (a *Arena) shelfOf(owner uint64) *shelf { return &a.shelves[owner%shelfCount] }

// take returns a free block, if possible one of owner's; or nil.
func (s *shelf) take(k kind, owner uint64) *Block {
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
	for i := pick; i >= max(0, len(free)-ownReach); i-- {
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

// put reports whether the shelf has taken b.
func (s *shelf) put(b *Block) bool {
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

// sweepBlocks returns the blocks that have been free for idleTrims, or all if the shelf is closing.
func (s *shelf) sweepBlocks(closing bool) (gone []*Block) {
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

// sweepWindows returns the windows if none has been asked for lately, or the shelf is closing.
func (s *shelf) sweepWindows(closing bool) (idle []*Window) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if closing || !s.lent {
		idle, s.windows = s.windows, nil
	}
	s.lent, s.closed = false, s.closed || closing
	return idle
}
