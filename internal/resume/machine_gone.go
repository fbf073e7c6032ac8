package resume

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"syscall"
	"time"

	"github.com/goxprt/xprt/verbs"
)

// A link's failure must stay invisible, and the death of the listener's process must not. This file
// tells the two apart by what redials meet; docs/guarantees.md has the table.

const (
	// How long dials must be refused before the listener counts as gone. A TCP port closes only with its listener. An
	// RDMA listener takes up to a second to follow a device or an address that has returned, and a proxy may have other
	// servers to try.
	tcpGrace  = 250 * time.Millisecond
	longGrace = 2 * time.Second

	// Behind a balancer, other listeners must also have answered balancerTries times. Meanwhile the back-off doubles
	// only balancerSteps times.
	balancerTries = 8
	balancerSteps = 5
)

// A listenerInfo is where the session's listener was last reached, and what it said there.
type listenerInfo struct {
	peerTraits
	paths []path // to that address, on each provider
	// decisive is the path whose refusal shows that the listener is gone. On the others it may never
	// have listened.
	decisive path
	port     uint16 // if not 0, the listener is closed, and resumes only at this private port
}

// update follows the commit on l, which is on one of paths.
func (h *listenerInfo) update(l *linkRecord, paths []path) {
	h.peerTraits, h.decisive = l.peer, l.path
	h.paths = slices.DeleteFunc(slices.Clone(paths), func(p path) bool { return p.addr != l.path.addr })
	if i := slices.IndexFunc(h.paths, path.onTCP); i >= 0 && l.peer.onTCP {
		h.decisive = h.paths[i]
	}
}

// route returns what to dial for p.
func (h *listenerInfo) route(p path) path {
	if h.port != 0 {
		p.addr = withPort(p, h.port)
	}
	return p
}

// withPort returns p's address with another port. A name on mem:// gains one.
func withPort(p path, port uint16) string {
	if at, err := netip.ParseAddrPort(p.addr); err == nil && p.provider.Name() != schemeMem {
		return netip.AddrPortFrom(at.Addr(), port).String()
	}
	return p.addr + ":" + strconv.Itoa(int(port))
}

// evidence holds the signs that the listener is gone, since it last answered.
type evidence struct {
	refusals   refusalState
	others     int // answers of other listeners at its address
	firstOther time.Time
}

type refusalState uint8

const (
	notRefused refusalState = iota
	inGrace                 // the decisive path has turned every dial away since timerGrace was set
	pastGrace               // one more refusal ends the session
)

func (m *machine) forgetEvidence() {
	m.dialing.evidence = evidence{}
	m.stopTimer(timerGrace)
}

// checkGone notes a redial that has failed with err. If that shows that the listener is gone, it returns the error that
// ends the session.
func (m *machine) checkGone(l *linkRecord, err error) error {
	d := m.dialing
	sameAddr := l.path.addr == d.last.addr
	proxied := !d.listener.direct || d.refusalGrace != 0
	// A refusal with a reason, on any path, may come from the session's own listener.
	busy := errors.Is(err, ErrRefused) || slices.ContainsFunc(d.round.failures, func(f failure) bool { return errors.Is(f.err, ErrRefused) })
	switch grace := m.grace(l, err); {
	case l.path == d.listener.decisive && grace > 0 && !busy:
		return m.noteRefusal(grace)
	case l.path == d.listener.decisive, busy:
		d.evidence.refusals = notRefused
		m.stopTimer(timerGrace)
	}
	switch {
	case !sameAddr: // the session's own listener may only be out of reach
	case errors.Is(err, errOtherListener) && proxied: // a balancer may pick the session's own next
		return m.noteOtherListener()
	case errors.Is(err, verbs.ErrForeignPeer) && l.state == linkConnecting && !proxied:
		// One such answer is no proof, since Config.Plain takes a late greeting for plain TCP.
		return m.noteOtherListener()
	case final(err):
		return err
	}
	return nil
}

func (m *machine) noteRefusal(grace time.Duration) error {
	d := m.dialing
	switch d.evidence.refusals {
	case pastGrace:
		return fmt.Errorf("%w: no server has been at %v for %v, so its process is gone; dial again", ErrLost, d.listener.route(d.listener.decisive), grace)
	case notRefused:
		d.evidence.refusals = inGrace
		m.setTimer(timerGrace, grace)
	}
	return nil
}

// grace returns how long dials may fail as l's has before the listener counts as gone. Unless that is positive, the
// resume window decides.
func (m *machine) grace(l *linkRecord, err error) time.Duration {
	d := m.dialing
	refused := errors.Is(err, syscall.ECONNREFUSED)
	// A proxy that was refused hangs up at once. One that takes long cannot reach its server, which may be alive.
	hungUp := NotXprt(err) && errors.Is(err, syscall.ECONNRESET) && m.event.now.Sub(l.dialedAt) < headStart
	switch {
	case !refused && !hungUp:
		return 0
	case d.refusalGrace != 0:
		return d.refusalGrace
	case hungUp && !d.listener.direct:
		return longGrace
	case hungUp, !d.listener.direct: // the listener itself is there, or a proxy may be restarting
		return 0
	case l.path.provider.Name() == schemeRDMA:
		return longGrace
	}
	return tcpGrace
}

// onGraceOver asks the decisive path once more, at once: the round may be waiting for a silent path.
func (m *machine) onGraceOver() {
	d := m.dialing
	d.evidence.refusals = pastGrace
	m.abandonRound(nil)
	d.round = round{queue: []path{d.listener.decisive}}
	m.dialNext()
}

func (m *machine) noteOtherListener() error {
	d, now := m.dialing, m.event.now
	if d.evidence.others == 0 {
		d.evidence.firstOther = now
	}
	d.evidence.others++
	d.backoffSteps = min(d.backoffSteps, balancerSteps)
	if d.evidence.others >= balancerTries && now.Sub(d.evidence.firstOther) >= longGrace {
		return errOtherListener
	}
	return nil
}
