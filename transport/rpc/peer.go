package rpc

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"slices"
	"sync"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/rpcrdma"
	"github.com/goxprt/xprt/internal/rpcwire"
)

// How long a server that is shutting down keeps a client that has nothing in progress.
const (
	foreignLinger = 100 * time.Millisecond // for the last replies to arrive: nothing acknowledges them
	absentLinger  = time.Second            // for it to resume, for replies that were on their way and calls that never came
)

var errLeft = fmt.Errorf("the peer has left: %w", net.ErrClosed)

// shared is what a server's peers have in common.
type shared struct {
	cfg       *settings
	handler   Handler
	placers   map[Proc]Placer
	hooks     hooks
	responder rpcrdma.Responder
	cache     replyCache
	memory    memoryBudget
	panics    atomic.Uint64
}

func (s *shared) init(cfg *settings, mux *Mux) {
	s.cfg, s.handler, s.cache.limit = cfg, mux.handler(), cfg.ReplyCache
	s.placers = mux.namedPlacers()
	s.memory.limit, s.responder.SpareMemory = cfg.MaxMemory, cfg.spareMemory()
	s.responder.Links, s.responder.Credits, s.responder.MaxPayload = cfg.links, cfg.Credits, cfg.MaxPayload
}

// state returns what a server tells an xprt client.
func (s *shared) state() codec.RPCState {
	state := s.cfg.state()
	state.Closing = s.responder.Closing.Load()
	state.Features |= codec.RPCExports | s.placing()
	if s.hooks.admit != nil {
		state.Features |= codec.RPCAdmission
	}
	return state
}

// placing returns the feature that asks callers for the size of their Data, if that is of use.
func (s *shared) placing() codec.RPCFeatures {
	if len(s.placers) == 0 {
		return 0
	}
	return codec.RPCPlacing
}

type peerState uint8

const (
	peerNew peerState = iota // has had no link yet
	peerKnown
	peerEnded
)

// A peer is one client as its server sees it, with an inlet for each wire of its session.
// peer_call.go has the path of a call. To a client that serves callbacks, its server is a peer too.
type peer struct {
	identity Peer
	memory   memoryAccount
	server   *shared
	session  session
	retire   func(*peer) // runs on a goroutine of its own after the session's end

	// mu comes after the session's lock: no method of the session that locks is called under it.
	// The link's handlers take it, so nothing waits, polls or posts under it.
	mu         *sync.Mutex
	state      peerState
	foreign    bool // it is not xprt, so its errors are not explained
	resumes    bool // it resends calls on a new wire, so its replies are kept
	extended   bool // it has codec.RPCExtended
	admission  admission
	callbacks  *dispatcher // of a server to this client; nil if it serves none
	slots      slotTable
	pool       workerPool
	argBuffers [][]byte  // free ones, for the inline part of calls; dropped when the client is idle
	idleAt     time.Time // since when dismiss has found nothing in progress
	count      peerCounters

	inlets []*inlet       // empty between links; replaced, never changed in place, since a pump releases mu
	left   rpcwire.LinkID // the latest link that the client has retired; it may not have been attached yet
}

func newPeer(mu *sync.Mutex, server *shared, s session, retire func(*peer)) *peer {
	p := &peer{mu: mu, server: server, session: s, retire: retire}
	p.identity.init(s.Serial())
	p.slots = slotTable{mu: p.mu, cache: &server.cache, session: s}
	p.pool.mu, p.pool.do = p.mu, p.doLocked
	server.cache.tables.Store(&p.slots, nil)
	return p
}

// attachLocked opens in on a new wire, which may be the first, and takes what the client has said on it.
func (p *peer) attachLocked(in *inlet, wire rpcwire.ServeWire, remote net.Addr, foreign bool, client codec.RPCState) {
	in.wire, in.remote, p.idleAt = wire, remote, time.Time{}
	p.inlets = append(slices.Clip(p.inlets), in)
	if p.state == peerNew { // a link that joins states nothing
		p.foreign, p.extended = foreign, client.Features.Has(codec.RPCExtended)
		if client.Features.Has(codec.RPCAccess) {
			p.identity.exports = newExportTable(p.mu)
		}
	}
	p.followFirstInletLocked()
	p.slots.attachLocked()
	if p.state == peerNew {
		p.state = peerKnown
		p.judgeLocked()
	}
}

// followFirstInletLocked has the oldest wire stand for all.
func (p *peer) followFirstInletLocked() {
	first := p.inlets[0]
	p.pool.wire = first.wire
	p.identity.setAddr(first.remote)
}

func (p *peer) detachLocked(in *inlet) {
	p.inlets = slices.DeleteFunc(slices.Clone(p.inlets), func(other *inlet) bool { return other == in })
	for _, s := range p.slots.all {
		if s.inlet == in {
			p.dropParkedLocked(s)
			p.slots.unwireLocked(s)
		}
	}
	if p.pool.wire == in.wire {
		p.pool.detachLocked()
	}
	if len(p.inlets) == 0 {
		p.argBuffers = nil
		p.slots.detachLocked()
		return
	}
	p.followFirstInletLocked()
	p.pool.wire.RequestTickLocked()
	p.pool.rouseLocked() // for the calls that came during the drain
}

// endLocked follows the end of the session, and of its last wire.
func (p *peer) endLocked(err error) {
	p.state = peerEnded
	p.identity.cancel(cmp.Or(err, errLeft))
	for _, s := range p.slots.all {
		p.slots.forgetLocked(s)
		if s.running != nil {
			s.running.Cancel()
		}
	}
	if p.callbacks != nil {
		p.callbacks.endSessionLocked(context.Cause(p.identity.ctx))
	}
	go p.retire(p)
}

// tickLocked reports whether another tick is needed.
func (p *peer) tickLocked() (again bool) {
	p.slots.returnSpareLocked()
	busy := p.pool.trimLocked()
	if !busy {
		p.argBuffers = nil
	}
	return p.slots.expireFetchesLocked() || busy
}

// dismiss tells the client that the server is closing, and reports whether its session may be ended
// without its goodbye.
func (p *peer) dismiss() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	inUse := false
	for _, in := range p.inlets {
		inUse = in.wire.AnnounceClosingLocked() || inUse
	}
	if inUse || slices.ContainsFunc(p.slots.all, (*slot).owes) {
		p.idleAt = time.Time{}
		return false
	}
	if p.idleAt.IsZero() {
		p.idleAt = time.Now()
	}
	if p.foreign {
		return time.Since(p.idleAt) >= foreignLinger
	}
	return time.Since(p.idleAt) >= absentLinger
}
