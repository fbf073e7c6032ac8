package soft

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/goxprt/xprt/verbs"
)

const (
	endpointName   = "endpoint"
	defaultBacklog = 16384
	rejectLag      = 5 * time.Millisecond // from the flush to the rejection, with FlushBeforeReject
)

var errAbandoned = fmt.Errorf("soft: the endpoint was disconnected: %w", verbs.ErrClosed)

type phase uint8

const (
	phaseResolved   phase = iota // may Connect
	phaseRequested               // may Accept or Reject
	phaseConnecting              // inside Connect
	phaseAnswered                // connected, or past trying
)

// An endpoint is what the endpoints of both fabrics share.
type endpoint struct {
	dev    *device
	remote net.Addr
	offer  verbs.ConnParams // the request that it was made for, in the local view

	mu     sync.Mutex // before any lock of the queue pair
	local  net.Addr
	qp     *qp
	phase  phase
	cancel func() // ends a Connect
	closed bool
}

func (e *endpoint) Device() verbs.Device { return e.dev }
func (e *endpoint) RemoteAddr() net.Addr { return e.remote }

func (e *endpoint) LocalAddr() net.Addr {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.local
}

// createQP makes the queue pair; own must point at the link's field for it.
func (e *endpoint) createQP(pd verbs.PD, cfg verbs.QPConfig, l link, own **qp) (verbs.QP, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	switch {
	case e.closed:
		return nil, closed(endpointName)
	case e.qp != nil:
		return nil, invalid("the endpoint already has a queue pair")
	}
	q, err := e.dev.newQP(pd, cfg, l)
	if err != nil {
		return nil, err
	}
	e.qp, *own = q, q
	if e.dev.traits.LatePosts == LateStranded {
		return drainerQP{q}, nil
	}
	return q, nil
}

func (e *endpoint) checkPhaseLocked(call string, want phase) error {
	switch {
	case e.closed:
		return closed(endpointName)
	case e.phase == want:
		return nil
	case want == phaseResolved:
		return invalid("%s needs an unused endpoint from Resolve", call)
	}
	return invalid("%s needs an unanswered request", call)
}

// checkStartLocked vets a Connect or an Accept.
func (e *endpoint) checkStartLocked(call string, want phase, p verbs.ConnParams, maxData int) error {
	if err := e.checkPhaseLocked(call, want); err != nil {
		return err
	}
	switch depth := int(max(p.InitiatorDepth, p.ResponderDepth)); {
	case e.qp == nil:
		return invalid("%s needs a queue pair; call CreateQP first", call)
	case e.qp.failed.Load():
		return invalid("%s needs a queue pair that is neither closed nor in the error state", call)
	case len(p.Data) > maxData:
		return invalid("%s carries at most %d bytes of private data, not %d", call, maxData, len(p.Data))
	case depth > e.dev.attr.MaxReadDepth:
		return invalid("read depth %d is over the device's limit of %d", depth, e.dev.attr.MaxReadDepth)
	case max(p.Retries, p.RNRRetries) > rnrForever:
		return invalid("retry counts go from 0 to 7, not to %d", max(p.Retries, p.RNRRetries))
	}
	return nil
}

// startConnect vets a Connect, which cancel can end.
func (e *endpoint) startConnect(p verbs.ConnParams, cancel func()) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := e.checkStartLocked("Connect", phaseResolved, p, verbs.MaxConnectData); err != nil {
		return err
	}
	e.phase, e.cancel = phaseConnecting, cancel
	return nil
}

// startAcceptLocked vets an Accept, cuts p's depths to the offer and readies the queue pair.
func (e *endpoint) startAcceptLocked(p *verbs.ConnParams) error {
	if err := e.checkStartLocked("Accept", phaseRequested, *p, verbs.MaxAcceptData); err != nil {
		return err
	}
	e.phase = phaseAnswered
	e.qp.establish(agree(p, *p, e.offer, false))
	return nil
}

func (e *endpoint) startRejectLocked(data []byte) error {
	if err := e.checkPhaseLocked("Reject", phaseRequested); err != nil {
		return err
	}
	if len(data) > verbs.MaxRejectData {
		return invalid("Reject carries at most %d bytes of private data, not %d", verbs.MaxRejectData, len(data))
	}
	e.phase = phaseAnswered
	return nil
}

// endLocked ends a Connect, forbids any later one, and reports whether a request is unanswered.
func (e *endpoint) endLocked() (unanswered bool) {
	if e.phase == phaseConnecting {
		e.cancel()
	}
	unanswered = e.phase == phaseRequested
	e.phase, e.cancel = phaseAnswered, nil
	return unanswered
}

func (e *endpoint) markClosed() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	switch {
	case e.closed:
		return closed(endpointName)
	case e.qp != nil && !e.qp.closed.Load():
		return busy(endpointName, qpName)
	}
	e.closed = true
	return nil
}

// agree settles the terms from this side's parameters and the peer's, and writes the depths to out.
func agree(out *verbs.ConnParams, own, peer verbs.ConnParams, dialer bool) terms {
	out.InitiatorDepth = min(own.InitiatorDepth, peer.InitiatorDepth)
	out.ResponderDepth = min(own.ResponderDepth, peer.ResponderDepth)
	return terms{dialer: dialer, initiator: out.InitiatorDepth, responder: out.ResponderDepth, rnrRetries: own.RNRRetries}
}

// localView returns a copy of the peer's parameters as this side is to see them.
func (d *device) localView(p verbs.ConnParams, maxData int) verbs.ConnParams {
	limit := uint8(d.attr.MaxReadDepth)
	p.InitiatorDepth, p.ResponderDepth = min(p.ResponderDepth, limit), min(p.InitiatorDepth, limit)
	p.Data = d.privateData(p.Data, maxData)
	return p
}

func (d *device) privateData(data []byte, maxData int) []byte {
	size := len(data)
	if d.traits.PadPrivateData {
		size = maxData
	}
	own := make([]byte, size)
	copy(own, data)
	return own
}

// rejection is how a Connect ends when it is rejected. Only stated data is padded.
func (e *endpoint) rejection(ctx context.Context, data []byte) error {
	if e.dev.traits.FlushBeforeReject {
		e.qp.fail()
		e.qp.settle()
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(rejectLag):
		}
	}
	if len(data) == 0 {
		return &verbs.RejectError{}
	}
	return &verbs.RejectError{Data: e.dev.privateData(data, verbs.MaxRejectData)}
}

type request struct {
	ep     verbs.Endpoint
	params verbs.ConnParams
}

// A backlog holds the requests of a listener that Next has not returned.
type backlog struct {
	mu      sync.Mutex
	arrived sync.Cond
	room    int
	ready   ring[request]
	closed  bool
}

func newBacklog(limit int) *backlog {
	b := &backlog{room: cmp.Or(max(limit, 0), defaultBacklog)}
	b.arrived.L = &b.mu
	return b
}

// reserve takes a place, for put to fill or unreserve to give back.
func (b *backlog) reserve() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.room == 0 {
		return false
	}
	b.room--
	return true
}

func (b *backlog) unreserve() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.room++
}

// put queues a request, or rejects it if the listener has closed.
func (b *backlog) put(r request) {
	b.mu.Lock()
	open := !b.closed
	if open {
		*b.ready.push() = r
		b.arrived.Signal()
	}
	b.mu.Unlock()
	if !open {
		_ = r.ep.Close() // cannot fail: it has no queue pair
	}
}

func (b *backlog) Next() (verbs.Endpoint, verbs.ConnParams, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for !b.closed && b.ready.len() == 0 {
		b.arrived.Wait()
	}
	if b.closed {
		return nil, verbs.ConnParams{}, closed("listener")
	}
	r := *b.ready.at(0)
	*b.ready.at(0) = request{}
	b.ready.pop()
	b.room++
	return r.ep, r.params, nil
}

// close ends Next and rejects the waiting requests.
func (b *backlog) close() error {
	b.mu.Lock()
	was, waiting := b.closed, b.ready
	b.closed, b.ready = true, ring[request]{}
	b.arrived.Broadcast()
	b.mu.Unlock()
	if was {
		return closed("listener")
	}
	for i := range waiting.len() {
		_ = waiting.at(i).ep.Close() // as in put
	}
	return nil
}
