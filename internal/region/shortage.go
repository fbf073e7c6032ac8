package region

import (
	"errors"
	"fmt"

	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/mem"
)

// A shortageError means that a transfer got no pinned memory.
type shortageError struct {
	error
	need, limit int64
}

func (e *shortageError) Unwrap() error { return e.error }

func overWholeLimit(need, limit int64) error {
	return fmt.Errorf("%w: a transfer needs %d bytes, and the process may pin %d; raise `ulimit -l` to %d (KiB) or more",
		mem.ErrLimit, need, limit, 2*need/1024)
}

func stillWaiting(need, limit int64, verdict admission) error {
	holders := "other transfers"
	if verdict == accountFull {
		holders = "unanswered calls to this server"
	}
	return fmt.Errorf("%w for %d bytes of pinned memory, which %s hold (%w); raise `ulimit -l` from %d (KiB)",
		ErrGaveUp, need, holders, mem.ErrLimit, limit/1024)
}

// A Floor is the least memory that has been pinned for other things than transfers while a server
// had a link. No transfer of that server can expect to get it.
type Floor struct{ least int64 } // guarded by memory.mu; 0 until it is measured

// Measure follows the setting up of l.
func (f *Floor) Measure(l *link.Link) {
	budget := l.Domain().Budget
	if budget == nil {
		return
	}
	memory.mu.Lock()
	defer memory.mu.Unlock()
	held := budget.Used() - memory.pinned
	if held > 0 && (f.least == 0 || held < f.least) {
		f.least = held
	}
}

// RulesOut reports whether err is a shortage that will not pass.
func (f *Floor) RulesOut(err error) bool {
	short, ok := errors.AsType[*shortageError](err)
	memory.mu.Lock()
	defer memory.mu.Unlock()
	return ok && short.need > short.limit-f.least
}
