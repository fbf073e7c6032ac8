package soft

import (
	"context"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/goxprt/xprt/verbs"
)

const (
	endpointName = "endpoint"
	rejectDelay  = 5 * time.Millisecond // from the flush to the rejection, with FlushBeforeReject
)

var errDisconnected = fmt.Errorf("soft: the endpoint was disconnected: %w", verbs.ErrClosed)

type phase uint8

const (
	phaseResolved   phase = iota // may Connect
	phaseRequested               // may Accept or Reject
	phaseConnecting              // inside Connect
	phaseAnswered                // connected, rejected or failed
)

// An endpoint is the part that memEndpoint and tcpEndpoint have in common.
type endpoint struct {
	dev       *device
	remote    net.Addr
	requested verbs.ConnParams // a listener's endpoint keeps the dialer's parameters here, in the local view

	mu     sync.Mutex // taken before any lock of the queue pair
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

// createQP makes the queue pair on link l, and stores it in *linkQP too.
func (e *endpoint) createQP(pd verbs.PD, cfg verbs.QPConfig, l link, linkQP **qp) (verbs.QP, error) {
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
	e.qp, *linkQP = q, q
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

// checkStartLocked checks the state and the parameters of a Connect or an Accept.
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

// startConnect checks and begins a Connect. A Disconnect or Close meanwhile calls cancel.
func (e *endpoint) startConnect(p verbs.ConnParams, cancel func()) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := e.checkStartLocked("Connect", phaseResolved, p, verbs.MaxConnectData); err != nil {
		return err
	}
	e.phase, e.cancel = phaseConnecting, cancel
	return nil
}

// startAcceptLocked checks an Accept, lowers p's depths to the dialer's, and makes the queue pair
// ready to send.
func (e *endpoint) startAcceptLocked(p *verbs.ConnParams) error {
	if err := e.checkStartLocked("Accept", phaseRequested, *p, verbs.MaxAcceptData); err != nil {
		return err
	}
	e.phase = phaseAnswered
	e.qp.establish(negotiate(p, *p, e.requested, false))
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

// negotiate combines this side's parameters with the peer's, and also writes the resulting depths to
// out.
func negotiate(out *verbs.ConnParams, own, peer verbs.ConnParams, dialer bool) negotiated {
	out.InitiatorDepth = min(own.InitiatorDepth, peer.InitiatorDepth)
	out.ResponderDepth = min(own.ResponderDepth, peer.ResponderDepth)
	return negotiated{dialer: dialer, initiator: out.InitiatorDepth, responder: out.ResponderDepth, rnrRetries: own.RNRRetries}
}

// localView returns a copy of the peer's parameters with the depths swapped, as [verbs.ConnParams]
// says.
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

// rejection returns the error of a rejected Connect. Empty private data is not padded.
func (e *endpoint) rejection(ctx context.Context, data []byte) error {
	if e.dev.traits.FlushBeforeReject {
		e.qp.fail()
		e.qp.flushIfFailed()
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(rejectDelay):
		}
	}
	if len(data) == 0 {
		return &verbs.RejectError{}
	}
	return &verbs.RejectError{Data: e.dev.privateData(data, verbs.MaxRejectData)}
}
