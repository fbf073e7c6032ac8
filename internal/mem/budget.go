package mem

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
)

// Unlimited is the limit of a process that may pin any amount.
const Unlimited = 1 << 62

// ErrLimit means that work needs more pinned memory than the process may have.
var ErrLimit = errors.New("locked-memory limit reached")

// A Budget counts pinned bytes against a limit.
type Budget struct {
	limit func() int64

	mu    sync.Mutex
	used  int64
	freed chan struct{} // closed at the next Release; nil if nobody waits
}

// Process is the budget of this process. Its limit follows RLIMIT_MEMLOCK.
var Process = &Budget{limit: lockLimit}

// NewBudget returns a budget with a fixed limit.
func NewBudget(limit int64) *Budget { return &Budget{limit: func() int64 { return limit }} }

// Limit returns the most bytes that may be pinned.
func (b *Budget) Limit() int64 { return b.limit() }

// Used returns the bytes pinned now.
func (b *Budget) Used() int64 {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.used
}

// Take charges size bytes, in whole pages as the kernel does, or fails at once.
func (b *Budget) Take(size int) error {
	_, err := b.take(size)
	return err
}

// Wait charges size bytes once they are free. More than the whole limit fails at once.
func (b *Budget) Wait(ctx context.Context, size int) error {
	for {
		freed, err := b.take(size)
		if freed == nil {
			return err
		}
		select {
		case <-freed:
		case <-ctx.Done():
			return fmt.Errorf("%w: %w", ctx.Err(), err)
		}
	}
}

// take returns, with an error that waiting may cure, the channel to wait on.
func (b *Budget) take(size int) (<-chan struct{}, error) {
	n, limit := Pages(size), b.limit()
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.used+n <= limit {
		b.used += n
		return nil, nil
	}
	if n > limit {
		return nil, limitError(n, b.used, limit)
	}
	if b.freed == nil {
		b.freed = make(chan struct{})
	}
	return b.freed, limitError(n, b.used, limit)
}

// Release returns what Take or Wait charged.
func (b *Budget) Release(size int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.used -= Pages(size)
	if b.freed != nil {
		close(b.freed)
		b.freed = nil
	}
}

// Pages rounds size up to whole pages.
func Pages(size int) int64 {
	page := int64(os.Getpagesize())
	return (int64(size) + page - 1) / page * page
}

func limitError(need, used, limit int64) error {
	return fmt.Errorf("%w: %d more bytes are needed, with %d of %d in use; raise `ulimit -l` to %d (KiB) or more",
		ErrLimit, need, used, limit, (used+need+1023)/1024)
}
