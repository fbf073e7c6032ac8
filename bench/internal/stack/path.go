package stack

import (
	"context"
	"errors"
	"sync"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/verbstest"
)

var errPathDown = errors.New("the path is down")

// A Path is the network between some clients and their server, simulated at the clients' end. The
// zero value is up.
type Path struct {
	down atomic.Bool

	mu      sync.Mutex
	faults  *verbstest.Faults
	sockets []*Socket
}

// Down kills every link, and makes dials fail until Up.
func (p *Path) Down() {
	p.down.Store(true)
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.faults != nil {
		p.faults.KillLinks()
	}
	for _, s := range p.sockets {
		s.Break()
	}
}

// Up lets dials through again.
func (p *Path) Up() { p.down.Store(false) }

func (p *Path) check() error {
	if p != nil && p.down.Load() {
		return errPathDown
	}
	return nil
}

func (p *Path) carry(s *Socket) {
	if p != nil {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.sockets = append(p.sockets, s)
	}
}

// over returns equal providers to all the path's clients, so that they share resources as usual.
func (p *Path) over(base verbs.Provider) verbs.Provider {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.faults == nil {
		p.faults = verbstest.Inject(base)
		// A dial that was under way when the path went down must not outlive it.
		p.faults.SetHook(func(call verbstest.Call) error {
			if len(call.Sends) > 0 {
				return p.check()
			}
			return nil
		})
	}
	return pathProvider{p.faults, p}
}

type pathProvider struct {
	verbs.Provider
	path *Path
}

func (p pathProvider) Resolve(ctx context.Context, addr string, opt verbs.PathOptions) (verbs.Endpoint, error) {
	if err := p.path.check(); err != nil {
		return nil, err
	}
	return p.Provider.Resolve(ctx, addr, opt)
}
