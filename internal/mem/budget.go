package mem

import (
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

	mu   sync.Mutex
	used int64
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
	n, limit := Pages(size), b.limit()
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.used+n > limit {
		return limitError(n, b.used, limit)
	}
	b.used += n
	return nil
}

// Release returns what Take charged.
func (b *Budget) Release(size int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.used -= Pages(size)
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
