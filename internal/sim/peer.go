package sim

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/transport/rpc"
	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/verbstest"
)

// A host is a process with its paths. Each is a distinct provider, so that it shares no buffers with
// other hosts.
type host struct {
	verbs.Provider
	first *peer
	urls  []string
	paths []*verbstest.Path
}

// A peer is one Conn or one RPC client, with its other end.
type peer struct {
	*run
	group *Group
	id    int
	name  string
	host  *host
	jobs  []*job

	conn, accepted *transport.Conn
	client         *rpc.Client
	served         atomic.Pointer[rpc.Peer]

	lost atomic.Error // the cause of its last loss of a link
	// failures counts the failures on its healthy paths before the calm.
	failures uint64
}

func (p *peer) String() string { return p.name }

func (p *peer) vanishes() bool { return p.group.suffers(Vanish) }

func (r *run) addPeers() {
	for i := range r.plan.Groups {
		g := &r.plan.Groups[i]
		var h *host
		for n := range g.Peers {
			p := &peer{run: r, group: g, id: len(r.peers), name: fmt.Sprintf("peer %d of group %d", n, i)}
			if h == nil || !g.OneHost {
				h = p.newHost()
			}
			p.host = h
			for _, j := range g.Jobs {
				p.jobs = append(p.jobs, r.serverSide.newJob(p, j))
			}
			r.peers = append(r.peers, p)
		}
	}
}

func (p *peer) newHost() *host {
	h := &host{Provider: p.audit, first: p}
	to := listenerName
	if p.group.RPC {
		to = serverName(p.plan.server(p.group))
	}
	for i, path := range p.group.Paths {
		name := fmt.Sprintf("host%d-path%d", p.id, i)
		h.urls, h.paths = append(h.urls, "mem://"+name), append(h.paths, p.faults.Path(name, to))
		h.shape(i, path)
	}
	return h
}

func (h *host) shape(i int, path Path) {
	if g := h.first.group; g.OneHost {
		path.Rate *= int64(g.Peers)
	}
	h.paths[i].Shape(path.Rate, time.Duration(path.Delay))
}

// healthy reports whether a path works in the calm.
func (h *host) healthy(i int) bool { return !h.first.vanishes() && (i > 0 || !h.first.group.cut()) }

func (s Settings) config(provider verbs.Provider) *transport.Config {
	return &transport.Config{
		Provider: provider, Polling: transport.PollEvents, PeerTimeout: time.Duration(s.PeerTimeout),
		SendDepth: s.SendDepth, RecvDepth: s.RecvDepth, BufferSize: s.BufferSize, Window: s.Window,
	}
}

func (p *peer) connect() {
	g := p.group
	cfg := g.Settings.config(p.host)
	cfg.Alternates, cfg.Standby, cfg.OnChange = p.host.urls[1:], g.Standby, p.changed
	var err error
	if g.RPC {
		p.client, err = rpc.Dial(context.Background(), p.host.urls[0], &rpc.Config{
			Transport: cfg, TLS: p.serverSide.tls, TrustedPeers: p.plan.Trusted,
			Credits: g.Settings.Credits, Links: g.Links, Callbacks: p.serverSide.callbacks,
		})
		p.must(err, p.name+" dials")
		_, err = p.client.Call(context.Background(), procHello, word(nil, p.id))
		p.must(err, p.name+" says hello")
		return
	}
	p.conn, err = transport.Dial(context.Background(), p.host.urls[0], cfg)
	p.must(err, p.name+" dials")
	p.must(p.pipe(p.conn).send(word(nil, p.id)), p.name+" says hello")
	p.accepted = <-p.serverSide.arrivals[p.id]
}

// A round is one run through a peer's work.
type round uint8

const (
	stormRound round = iota
	calmRound
)

// work does all the peer's jobs. One with a stopped receiver is started only once, and not waited for.
func (p *peer) work(r round) {
	var all sync.WaitGroup
	for _, j := range p.jobs {
		switch {
		case !j.Stopped:
			all.Go(func() { j.do(r) })
		case r == stormRound || p.group.Late || !p.plan.stormy():
			p.stopped.Go(func() { j.do(calmRound) })
		}
	}
	all.Wait()
}

// checkTime fails the run if a round of work took too long. since is when nothing hindered it any
// more.
func (p *peer) checkTime(since time.Time) {
	took, allowed := time.Since(since), p.plan.allowed(p.group)
	p.log("%v is done after %v, of %v allowed", p, max(0, took), allowed)
	if took > allowed {
		p.fail(Late, "%v took %v; the ideal is %v, and %v is allowed", p, took, p.plan.ideal(p.group), allowed)
	}
}

// checkAcknowledged checks that an idle Conn's data is acknowledged without being asked for, so that
// the senders can free their copies.
func (p *peer) checkAcknowledged() {
	if p.conn == nil || p.group.stopped() {
		return
	}
	wait := reclaimTime + 2*(p.group.worstPath().roundTrip()+lease)
	time.Sleep(wait)
	now, cancel := context.WithCancel(context.Background())
	cancel()
	for _, conn := range []*transport.Conn{p.conn, p.accepted} {
		if err := conn.Flush(now); err != nil {
			p.fail(Unacked, "%v has had no acknowledgement at %v, %v after all was read: %v", p, conn.LocalAddr(), wait, err)
		}
	}
}

func (p *peer) changed(c transport.Change) {
	p.log("%v: %s, at %v: %v", p, c.Kind, c.Local, c.Cause)
	switch c.Kind {
	case transport.LinkLost:
		p.lost.Store(c.Cause)
	case transport.DrainFailed:
		p.fail(Leaked, "%v: a drain failed: %v", p, c.Cause)
	}
}

// watchLinks starts the time in which no link or dial may fail on a healthy path.
func (p *peer) watchLinks() {
	p.lost.Store(nil)
	p.failures, _ = p.countFailures()
}

func (p *peer) checkLinks() {
	if now, causes := p.countFailures(); now > p.failures {
		p.fail(Dropped, "%v had %d failures in the calm; link lost: %v; last errors: %q", p, now-p.failures, p.lost.Load(), causes)
	}
}

func (p *peer) countFailures() (n uint64, causes []string) {
	var paths []transport.PathStats
	switch {
	case p.conn != nil:
		paths = p.conn.Paths()
	case p.client != nil:
		paths = p.client.Paths()
	}
	for _, path := range paths {
		if p.host.healthy(slices.Index(p.host.urls, path.Path)) {
			n, causes = n+path.Failures, append(causes, path.LastError)
		}
	}
	return n, causes
}

// close checks that nothing follows the last of a Conn's data, and closes both ends.
func (p *peer) close() {
	for _, j := range p.jobs {
		j.close()
	}
	switch {
	case p.client != nil:
		p.must(p.client.Close(), p.name+" closes")
	case p.conn == nil:
	case p.vanishes():
		_, _ = p.conn.Abort(), p.accepted.Abort() // they may have ended
	default:
		for _, ends := range [][2]*transport.Conn{{p.conn, p.accepted}, {p.accepted, p.conn}} {
			p.must(ends[0].CloseWrite(), p.name+" ends its data")
			p.checkEnd(p.pipe(ends[1]))
		}
		p.must(p.conn.Close(), p.name+" closes")
		p.must(p.accepted.Close(), p.name+" is closed")
	}
}
