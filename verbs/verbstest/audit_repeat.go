package verbstest

import "github.com/goxprt/xprt/verbs"

// A repeat excuses one second flush of a Read, straight after the first. siw flushes a Read that it
// has scheduled but not yet sent both as outstanding and as in progress.
type repeat struct {
	state repeatState
	id    uint64 // of the Read, while a repeat is allowed
}

type repeatState uint8

const (
	repeatNone repeatState = iota
	repeatAllowed
	repeatSpent
)

// follow notes a completion of the send queue, and whether the device may repeat its flush.
func (r *repeat) follow(wc *verbs.WC, repeatable bool) {
	switch {
	case r.state == repeatSpent:
	case repeatable && wc.Status == verbs.StatusFlushed:
		*r = repeat{repeatAllowed, wc.ID}
	default:
		r.state = repeatNone
	}
}

// take reports whether wc is the repeat.
func (r *repeat) take(wc *verbs.WC) bool {
	if r.state != repeatAllowed || wc.ID != r.id || wc.Status != verbs.StatusFlushed {
		return false
	}
	r.state = repeatSpent
	return true
}
