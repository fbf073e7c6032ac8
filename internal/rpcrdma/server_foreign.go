package rpcrdma

import (
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/rpcwire"
	"github.com/goxprt/xprt/sendctx"
	"github.com/goxprt/xprt/verbs"
)

// towardForeignClient is a server's policy towards a client that is not xprt. Such a client has no message
// for a keepalive, so it is probed with an RDMA Write of no bytes. That needs no key and no receive,
// and the client's device acknowledges it unseen.
type towardForeignClient struct {
	ch    *ServerChannel
	probe probeState
	since time.Time // when that state began, or the client was last heard from
	heard uint64    // the bytes received as of the last tick
	late  bool      // the probe was overdue at the last tick
}

type probeState uint8

const (
	probeIdle   probeState = iota
	probeDue               // waits for room in the send queue
	probePosted            // waits for its completion
)

func (p *towardForeignClient) receive(msg []byte) error {
	ch := p.ch
	// A call that goes unanswered during a shutdown is resent to the next server.
	if !codec.Answerable(msg) || ch.server.Closing.Load() {
		return nil
	}
	ch.unanswered++
	// Linux gives the credit of an interrupted call to the next, so allow some excess.
	if ch.unanswered > 2*ch.backed {
		return rpcwire.ProtocolError("it has %d calls in flight on %d credits", ch.unanswered, ch.backed)
	}
	x := newExchange()
	body, err := x.header.Parse(msg)
	switch h := &x.header; {
	case h.Version != codec.RDMAVersion:
		*h = codec.RDMAHeader{
			XID: h.XID, Version: h.Version, Proc: codec.ProcError,
			Fault: codec.FaultVersion, Detail: [2]uint32{codec.RDMAVersion, codec.RDMAVersion},
		}
		ch.outbox.Push(x)
	case err != nil || h.Extended():
		p.fault(x, codec.FaultChunk, nil)
		ch.outbox.Push(x)
	default:
		ch.service.PlainCallLocked(&x.Exchange, x.describe(body))
	}
	return nil
}

// fault has one code for them all, as the RFC does.
func (*towardForeignClient) fault(x *exchange, _ codec.Fault, _ []byte) {
	h := &x.header
	h.Proc, h.Fault, h.Timeout, x.body = codec.ProcError, codec.FaultChunk, 0, nil
}

// resendsAfter is true of a shortage that may pass, since the client would take a fault as final.
func (p *towardForeignClient) resendsAfter(shortage error) bool {
	return !p.ch.server.floor.RulesOut(shortage)
}

func (*towardForeignClient) announceClosing() bool { return false }

func (*towardForeignClient) notify(codec.Notice) {}

// tick probes a client that has been silent for KeepAlive, and drops one whose device does not answer.
func (p *towardForeignClient) tick(bool) {
	ch, cfg, now := p.ch, p.ch.server.Links, time.Now()
	if cfg.KeepAlive < 0 {
		return
	}
	ch.link.RequestTick()
	switch waited := now.Sub(p.since); {
	case p.heard != ch.traffic.Received || ch.transfers.running > 0: // transfers have a watch of their own
		p.since, p.heard, p.late = now, ch.traffic.Received, false
	case p.heard == 0 && p.probe == probeIdle && waited < cfg.HandshakeTimeout:
		// Until the client speaks, the link may not have been accepted, and a post would fail it.
	case p.probe == probeIdle:
		if waited >= cfg.KeepAlive {
			p.probe, p.since = probeDue, now
		}
	case p.late:
		ch.link.Fail(link.ErrSilent)
	default: // one tick more, in case this process was paused with the completion unpolled
		p.late = waited >= cfg.PeerTimeout-cfg.KeepAlive
	}
}

func (p *towardForeignClient) due() bool { return p.probe == probeDue }

func (p *towardForeignClient) add(batch *sendctx.Ring) {
	p.probe = probePosted
	batch.Add(verbs.SendWR{Op: verbs.OpWrite}, p)
}

// Completed implements [sendctx.Completer] for the probe. A failed one ends the link by itself.
func (p *towardForeignClient) Completed(error) {
	p.ch.mu.Lock()
	defer p.ch.mu.Unlock()
	p.probe, p.since, p.late = probeIdle, time.Now(), false
}
