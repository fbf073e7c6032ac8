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
	// How long a direct path may refuse. A TCP port closes only with its listener, while one on RDMA
	// takes up to a second to follow a device or an address that has returned.
	tcpGrace  = 250 * time.Millisecond
	rdmaGrace = 2 * time.Second

	// Behind a balancer, other listeners must have answered this often, and for this long, before the
	// session's own counts as gone. Meanwhile the back-off stays within strangerSteps.
	strangerTries = 8
	strangerGrace = 2 * time.Second
	strangerSteps = 5
)

// A home is where the session's listener was last reached, and what it said there.
type home struct {
	peerTraits
	paths []path // to that address, on each provider
	// witness is the path whose refusal shows that the listener is gone. On the others it may never
	// have listened.
	witness path
	port    uint16 // if not 0, the listener is closed, and resumes only at this private port
}

// settle follows the commit on l, which is on one of paths.
func (h *home) settle(l *linkRecord, paths []path) {
	l.peer.roundTrip = h.roundTrip
	h.peerTraits, h.witness = l.peer, l.path
	h.paths = slices.DeleteFunc(slices.Clone(paths), func(p path) bool { return p.addr != l.path.addr })
	if i := slices.IndexFunc(h.paths, path.onTCP); i >= 0 && l.peer.onTCP {
		h.witness = h.paths[i]
	}
}

// move takes the private port, which means nothing on the far side of a proxy.
func (h *home) move(port uint16) {
	if h.direct {
		h.port = port
	}
}

// route returns what to dial for p.
func (h *home) route(p path) path {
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

// omens are the signs, since the listener last answered, that it is gone.
type omens struct {
	refusals      refusalState
	strangers     int // other listeners that have answered at its address
	firstStranger time.Time
}

type refusalState uint8

const (
	notRefused refusalState = iota
	inGrace                 // the witness has refused every dial since timerGrace was set
	pastGrace               // one more refusal ends the session
)

func (m *machine) forgetOmens() {
	m.dialing.omens = omens{}
	m.stopTimer(timerGrace)
}

// weigh learns from a redial that has failed with err. If the session is lost it returns why.
func (m *machine) weigh(l *linkRecord, err error) error {
	d := m.dialing
	atHome := l.path.addr == d.last.addr
	proxied := !d.home.direct || d.refusalGrace != 0
	// "Busy" may be the listener's own word, on any path.
	busy := errors.Is(err, ErrRefused) || slices.ContainsFunc(d.round.failures, func(f failure) bool { return errors.Is(f.err, ErrRefused) })
	switch {
	case l.path == d.home.witness && errors.Is(err, syscall.ECONNREFUSED) && !busy:
		return m.noteRefusal()
	case l.path == d.home.witness, busy:
		d.omens.refusals = notRefused
		m.stopTimer(timerGrace)
	}
	switch {
	case !atHome: // the session's own listener may only be out of reach
	case errors.Is(err, errStranger) && proxied: // a balancer may pick the session's own next
		return m.noteStranger()
	case errors.Is(err, verbs.ErrForeignPeer) && l.state == linkConnecting && !proxied:
		// One is no proof: Config.Plain takes a late greeting for plain TCP.
		return m.noteStranger()
	case final(err):
		return err
	}
	return nil
}

func (m *machine) noteRefusal() error {
	d := m.dialing
	switch grace := d.grace(); {
	case d.omens.refusals == pastGrace:
		return fmt.Errorf("%w: nothing has listened at %v for %v, so its process is gone; dial again", ErrLost, d.home.route(d.home.witness), grace)
	case d.omens.refusals == notRefused && grace > 0:
		d.omens.refusals = inGrace
		m.setTimer(timerGrace, grace)
	}
	return nil
}

// grace returns how long refusals are waited out. If it is negative, the resume window decides.
func (d *dialing) grace() time.Duration {
	switch {
	case d.refusalGrace != 0:
		return d.refusalGrace
	case !d.home.direct: // a proxy may be restarting
		return -1
	case d.home.witness.provider.Name() == schemeRDMA:
		return rdmaGrace
	}
	return tcpGrace
}

// onGraceOver asks the witness once more, at once: the round may be waiting for a silent path.
func (m *machine) onGraceOver() {
	d := m.dialing
	d.omens.refusals = pastGrace
	m.abandonRound(nil)
	d.round = round{queue: []path{d.home.witness}}
	m.dialNext()
}

func (m *machine) noteStranger() error {
	d, now := m.dialing, m.event.now
	if d.omens.strangers == 0 {
		d.omens.firstStranger = now
	}
	d.omens.strangers++
	d.backoffSteps = min(d.backoffSteps, strangerSteps)
	if d.omens.strangers >= strangerTries && now.Sub(d.omens.firstStranger) >= strangerGrace {
		return errStranger
	}
	return nil
}
