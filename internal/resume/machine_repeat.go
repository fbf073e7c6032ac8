package resume

import (
	"errors"
	"slices"
	"syscall"
)

// On InfiniBand and RoCE the kernel takes over four seconds to resend a connection request that was lost.
// So a dialer without a link, once it has no other path to try, repeats an unanswered request on a new link.
// The original stays, since its listener may only be slow. Each repeat replaces the one before, so a path
// has two connects at most.

// deservesRepeat reports whether l is an original whose request may have been lost.
func (m *machine) deservesRepeat(l *linkRecord) bool {
	return m.state != up && l.state == linkConnecting && l.datagram && l.original == nil
}

func (m *machine) repeatRequests() {
	for _, l := range slices.Clone(m.links) {
		if m.deservesRepeat(l) {
			m.dropRepeat(l)
			m.dialing.round.repeated = true
			m.dial(l.path).original = l
		}
	}
	m.giveHeadStart()
}

// dropRepeat ends the repeat of original, if there is one that is unanswered too.
func (m *machine) dropRepeat(original *linkRecord) {
	if l := m.findLink(func(l *linkRecord) bool { return l.original == original && l.state == linkConnecting }); l != nil {
		m.drop(l, errNoAnswer)
	}
}

// onRepeatFailed leaves the path's outcome to the original, unless the answer holds for that as well.
func (m *machine) onRepeatFailed(l *linkRecord, err error) {
	if l.original.state == linkConnecting && (final(err) || errors.Is(err, syscall.ECONNREFUSED)) {
		m.drop(l.original, err)
		m.failDial(l, err)
		return
	}
	m.drop(l, err)
	m.dialNext()
}
