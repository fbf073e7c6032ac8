//go:build unix

package differ

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"strconv"

	"github.com/goxprt/xprt/internal/cable"
	"github.com/goxprt/xprt/internal/port"
)

// A scenario is something that befalls a server and a client that is connected to it.
type scenario struct {
	name           string
	server, client limits
	route          route
	stream         *stream // nil for the software's calls
	replySize      int     // 0 for the usual
	script         func(*play)
	differences    []difference
}

// A route is the way from the client to the server.
type route struct {
	relayed bool
	// rate is the relay's limit in bytes a second, or 0 for none.
	rate int
}

// A play is one run of a scenario, on one network.
type play struct {
	scenario scenario
	network  network
	// addr is the server's address.
	addr   string
	dialed string       // what clients dial
	relay  *cable.Cable // nil on a direct route
	server *process
	client *process

	children     []*process
	observations []observation
	// err is the error of the first step that failed.
	err error
}

func (s scenario) playOn(n network) ([]observation, error) {
	const host = "127.0.0.1"
	reserved, err := port.Reserve(host)
	if err != nil {
		return nil, err
	}
	defer reserved.Close()
	p := &play{scenario: s, network: n, addr: net.JoinHostPort(host, strconv.Itoa(reserved.Number))}
	p.dialed = p.addr
	if s.route.relayed {
		p.relay = cable.WithRate(s.route.rate)
		defer p.relay.Close()
		if p.dialed, err = p.relay.Route(p.addr); err != nil {
			return nil, err
		}
	}
	p.server = p.startServer(firstServer)
	p.client = p.startClient()
	p.client.do(connect)
	s.script(p)
	return p.observations, p.finish()
}

func (p *play) start(r role, addr string, l limits) *process {
	child := &process{play: p, role: r}
	p.children = append(p.children, child)
	if p.err == nil {
		p.err = child.start(childConfig{r, p.network, addr, l, p.scenario.stream, cmp.Or(p.scenario.replySize, usualReply)})
	}
	return child
}

func (p *play) startServer(r role) *process {
	server := p.start(r, p.addr, p.scenario.server)
	server.do(listen)
	return server
}

func (p *play) startClient() *process { return p.start(caller, p.dialed, p.scenario.client) }

// finish ends the children, and returns all that is known of a failure.
func (p *play) finish() error {
	err := p.err
	for _, child := range p.children {
		if endErr := child.end(); endErr != nil {
			err = errors.Join(err, fmt.Errorf("%s: %w", child.role, endErr))
		}
	}
	if err == nil {
		return nil
	}
	for _, child := range p.children {
		if child.stderr.Len() > 0 {
			err = errors.Join(err, fmt.Errorf("the %s wrote:\n%s", child.role, &child.stderr))
		}
	}
	return err
}

func (p *play) note(subject string, got, onTCP Outcome) {
	p.observations = append(p.observations, observation{subject, got, onTCP})
}

// hold begins a call, and returns once it is in the server's handler.
func (p *play) hold(begin command) {
	p.server.do(holdNext)
	p.client.do(begin)
	p.server.do(awaitHeld)
}

// outlastLink lets a pause go on until the other end has dropped its link. TCP has nothing to wait
// for: a paused process's kernel answers for it.
func (p *play) outlastLink(other *process) {
	if p.network == xprt {
		other.do(awaitLinkLoss)
	}
}

// loseLink is outlastLink without a short PeerTimeout, which on a busy machine can pass before the
// pause has begun. It is for scenarios in which that would change the outcome.
func (p *play) loseLink(other *process) {
	if p.network == xprt {
		other.do(dropLinks)
		other.do(awaitLinkLoss)
	}
}

// outlastWindow lets a pause go on until the other end has given up.
func (p *play) outlastWindow(other *process) {
	if p.network == xprt {
		other.do(dropLinks)
		other.ask(awaitClosed)
	}
}

// beginOutage takes the path down, and returns once one end knows. That ends a link, while TCP only resends.
func (p *play) beginOutage(knows *process) {
	if p.network == plainTCP {
		p.relay.Silence()
		return
	}
	p.relay.Cut()
	knows.do(awaitLinkLoss)
}
