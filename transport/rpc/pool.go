package rpc

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"time"

	"go.uber.org/atomic"
)

// A Pool calls procedures on any of several servers that are alike. Each call goes to a server that is ready, and has
// the fewest of the Pool's calls outstanding. It is safe for concurrent use.
//
// A call that was not sent goes on to another server, and so does an Idempotent one whose server has gone. While no
// server is ready calls wait, for up to the resume window, unless all servers have rejected the client.
type Pool struct {
	cfg     *settings
	service *service // for the callbacks of all servers
	lookUp  func(ctx context.Context, network, host string) ([]net.IP, error)
	ctx     context.Context // ends at Close
	cancel  context.CancelFunc
	tasks   sync.WaitGroup // one for each name, and one for each member

	members    atomic.Pointer[[]*member] // those that take calls; replaced under mu
	turn       atomic.Uint64             // counts the choices among them
	middleware chain
	budget     retryBudget
	count      struct{ calls, failures, resends atomic.Uint64 }

	// mu comes before a Client's.
	mu        sync.Mutex
	started   bool
	poolAddrs []*poolAddr
	retiring  []*member     // no longer in members, and not closed yet
	past      ClientStats   // the sums of those that are closed
	changed   chan struct{} // closed when a server may have become ready; nil if no call waits
	outage    time.Time     // when calls first found no server ready; zero once one is
}

// NewPool returns a Pool of the servers at addrs, which are as for [Dial]. A host name stands for a server at each of
// its IP addresses, and is looked up again every few seconds. cfg applies to each server, but its MaxMemory to all.
//
// NewPool only checks its arguments. From the first call on, the Pool keeps a connection to every server.
func NewPool(addrs []string, cfg *Config) (*Pool, error) {
	s, err := cfg.resolve()
	if err == nil && len(s.links.Alternates) > 0 {
		err = errors.New("invalid Config.Transport.Alternates: they are addresses of one server, and a Pool has several")
	}
	if err != nil {
		return nil, fmt.Errorf("rpc: new pool: %w", err)
	}
	p := &Pool{cfg: s, service: newService(s, s.Callbacks), lookUp: net.DefaultResolver.LookupIP}
	if p.poolAddrs, err = parsePoolAddrs(addrs, s); err != nil {
		return nil, fmt.Errorf("rpc: new pool: %w", err)
	}
	p.budget.size = int64(s.Credits)
	p.members.Store(new([]*member))
	p.ctx, p.cancel = context.WithCancel(context.Background())
	return p, nil
}

// SetAddrs replaces the addresses. Servers that are in both lists keep their connections. One that is left out gets no
// more calls, and its connection is closed when its calls and streams have ended. After an error nothing has changed.
func (p *Pool) SetAddrs(addrs []string) error {
	poolAddrs, err := parsePoolAddrs(addrs, p.cfg)
	if err != nil {
		return fmt.Errorf("rpc: set addresses: %w", err)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.ctx.Err() != nil {
		return fmt.Errorf("rpc: set addresses: %w", net.ErrClosed)
	}
	added := len(poolAddrs)
	for _, old := range p.poolAddrs {
		if i := slices.IndexFunc(poolAddrs, old.equal); i >= 0 {
			poolAddrs[i] = old
			added--
		} else if old.stop != nil {
			old.stop()
		}
	}
	if added > 0 { // a discovery that repeats itself must not keep calls waiting for ever
		p.outage = time.Time{}
	}
	if p.poolAddrs = poolAddrs; p.started {
		p.reconcileLocked()
	}
	return nil
}

// reconcileLocked follows every name, and has one member for each server that the addresses stand for now.
func (p *Pool) reconcileLocked() {
	if p.ctx.Err() != nil {
		return
	}
	unwanted := make(map[target]*member)
	for _, m := range *p.members.Load() {
		unwanted[m.target] = m
	}
	var members []*member
	listed := make(map[target]bool)
	for _, src := range p.poolAddrs {
		if src.name != "" && src.stop == nil {
			ctx, stop := context.WithCancel(p.ctx)
			src.stop = stop
			p.tasks.Go(func() { p.follow(ctx, src) })
		}
		for _, t := range src.targets {
			if listed[t] {
				continue
			}
			m := unwanted[t]
			if m == nil {
				m = p.newMember(t)
				p.tasks.Go(m.run)
			}
			members, listed[t] = append(members, m), true
			delete(unwanted, t)
		}
	}
	p.members.Store(&members)
	for _, m := range unwanted {
		p.retiring = append(p.retiring, m)
		m.retire()
	}
	p.wakeLocked()
}

// wake has the calls that wait for a server look again.
func (p *Pool) wake() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.wakeLocked()
}

func (p *Pool) wakeLocked() {
	if !p.outage.IsZero() && p.anyReady() {
		p.outage = time.Time{}
	}
	if p.changed != nil {
		close(p.changed)
		p.changed = nil
	}
}

func (p *Pool) anyReady() bool {
	return slices.ContainsFunc(*p.members.Load(), func(m *member) bool { return m.ready() != nil })
}

// Use is as [Client.Use]. The middleware runs once for each call, however many servers that tries.
func (p *Pool) Use(m Middleware) { p.middleware.add(m) }

// Call is as [Client.Call].
func (p *Pool) Call(ctx context.Context, proc Proc, args []byte) ([]byte, error) {
	call := Call{Proc: proc, Args: args}
	if err := p.Do(ctx, &call); err != nil {
		return nil, err
	}
	return call.Results, nil
}

// Do is as [Client.Do], on one of the servers. A call with NoWait waits only for the first attempt to reach them.
func (p *Pool) Do(ctx context.Context, call *Call) error {
	if chain := p.middleware.load(); chain != nil {
		return through(ctx, chain, call, p.call)
	}
	return p.call(ctx, call)
}

// Open is as [Client.Open], on the server that has the fewest calls and streams.
func (p *Pool) Open(ctx context.Context, call *Call) (*Stream, error) {
	if chain := p.middleware.load(); chain != nil {
		return openThrough(ctx, chain, call, p.open)
	}
	return p.open(ctx, call)
}

// Reconnect is as [Client.Reconnect], for every server.
func (p *Pool) Reconnect() {
	for _, m := range *p.members.Load() {
		m.client.Reconnect()
	}
}

// Close is as [Client.Close], for every server.
func (p *Pool) Close() error {
	p.mu.Lock()
	closed := p.ctx.Err() != nil
	p.cancel()
	p.wakeLocked()
	p.mu.Unlock()
	if closed {
		return fmt.Errorf("rpc: close: %w", net.ErrClosed)
	}
	p.tasks.Wait()
	return nil
}

// PoolStats is a snapshot of a [Pool].
type PoolStats struct {
	// ClientStats has the sums for all servers, past ones too. Calls and Failures count a call once, however many
	// servers it has tried.
	ClientStats
	Ready   int           // servers that take calls now
	Servers []MemberStats // empty until the first call
}

// MemberStats is a snapshot of one server of a [Pool].
type MemberStats struct {
	ClientStats
	Addr      string // with an IP address in place of a host name
	Ready     bool
	Streams   int    // open now
	LastError string // of the latest attempt to connect; empty if that succeeded
}

// Stats returns a snapshot of the Pool. It works after Close too.
func (p *Pool) Stats() PoolStats {
	p.mu.Lock()
	defer p.mu.Unlock()
	sum := PoolStats{ClientStats: p.past}
	for _, m := range p.retiring {
		sum.add(m.client.Stats())
	}
	for _, m := range *p.members.Load() {
		s := MemberStats{ClientStats: m.client.Stats(), Addr: m.addr, Ready: m.ready() != nil, Streams: int(m.streams.Load())}
		if m.err != nil {
			s.LastError = m.err.Error()
		}
		if s.Ready {
			sum.Ready++
		}
		sum.add(s.ClientStats)
		sum.Servers = append(sum.Servers, s)
	}
	sum.Calls, sum.Failures = p.count.calls.Load(), p.count.failures.Load()
	sum.Resends += p.count.resends.Load()
	sum.RegisteredBytes, sum.BulkBytes = processMemory()
	return sum
}

// forget folds a member that is closed into the totals, unless it is still listed.
func (p *Pool) forget(m *member) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if i := slices.Index(p.retiring, m); i >= 0 {
		p.retiring = slices.Delete(p.retiring, i, i+1)
		p.past.add(m.client.Stats())
	}
}
