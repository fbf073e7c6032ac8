package region

import (
	"fmt"

	"github.com/goxprt/xprt/internal/mem"
)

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
