package rpc

import (
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/resume"
)

// How long a server that is shutting down keeps a client that has nothing in progress.
const (
	foreignLinger = 100 * time.Millisecond // for the last replies to arrive: nothing acknowledges them
	absentLinger  = time.Second            // for it to resume, and learn that its last calls never came
)

// A peer is one client as its server sees it, and the [resume.Protocol] of its session.
type peer struct {
	srv     *Server
	session *resume.Session
	workers sync.WaitGroup

	// mu comes after the session's lock: no method of the session that locks is called under it.
	// Handlers take it, so nothing waits, polls or posts under it.
	mu       sync.Mutex
	attached bool // at least once
	foreign  bool
	ended    bool
	slots    []*slot
	running  int
	idleAt   time.Time // since when dismiss has found nothing in progress
	count    peerCounters
	crew
	argBuffers [][]byte // free ones, for the inline part of calls; dropped when the client is idle

	// These start anew with each link.
	link    *link.Link // nil between links
	channel *channel
	peerFlow
	outbox queue[*exchange]
}

// peerFlow is the state of a peer that starts anew with each link.
type peerFlow struct {
	remote    net.Addr
	sendLimit int // the inline threshold
	credits   int
	canRead   bool // the client serves RDMA Reads
	probe     probe

	controlBusy bool // this side's control message is unanswered
	controlDue  bool
	ackDue      bool
	wanting     bool // as told to the link
	told        bool // that the server is closing
	deaf        bool // nothing after nonsense is believed
}

// A slot runs one call at a time. An xprt client names its slots, so a slot can tell a resend from
// the next call and answer it without running it. A foreign client's call takes any free one.
type slot struct {
	xid      uint32       // of the last call that began to run
	running  *callContext // that call's, until its handler returns
	kept     *result      // and then its result, until the next call, a release or an eviction
	waiter   *exchange    // the message on the current link that is owed an answer
	fetching bool         // the client was told to offer more room for kept
	fetchBy  time.Time    // after which kept is like any other reply
}

func (p *peer) AppendState(b []byte) []byte {
	cfg, closing := p.srv.cfg, p.srv.closing.Load()
	p.mu.Lock()
	defer p.mu.Unlock()
	if closing && !p.attached {
		p.session.MarkFinished() // a new client reads that, and hangs up
	}
	return codec.RPCState{Slots: uint32(cfg.Credits), MaxPayload: uint32(cfg.MaxPayload), Closing: closing}.Append(b)
}

func (p *peer) Attach(l *link.Link, from resume.Peer) (resume.Channel, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if from.Foreign && p.srv.closing.Load() {
		return nil, errClosing
	}
	p.attached, p.foreign, p.link, p.idleAt = true, from.Foreign, l, time.Time{}
	p.movedAt = time.Now() // the last link's transfers may still be draining
	p.peerFlow = peerFlow{credits: min(grant(l.Credits()), p.srv.cfg.Credits), canRead: from.Params.InitiatorDepth > 0}
	p.sendLimit, _ = thresholds(l, from)
	_, p.remote = l.Addrs()
	if p.foreign {
		p.srv.floor.measure(l)
		p.probe.since = time.Now()
		l.RequestTick()
	}
	p.session.SetHeld(0)
	p.channel = &channel{end: p, link: l}
	p.channel.sender = l.Sender(p.channel, &p.mu)
	return p.channel, nil
}

func (p *peer) Detach() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.link = nil
	for p.outbox.len() > 0 {
		p.retireLocked(p.outbox.pop())
	}
	for _, s := range p.slots {
		if s.waiter, s.fetching = nil, false; s.kept != nil && s.kept.charged == 0 {
			p.forgetLocked(s)
		}
	}
	p.noteHeldLocked()
	p.dismissIdleLocked()
	p.rouseLocked() // for the calls that came during the drain
}

func (p *peer) End(error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.ended = true
	for _, s := range p.slots {
		if p.forgetLocked(s); s.running != nil {
			s.running.cancel()
		}
	}
	go p.srv.retire(p)
}

// noteHeldLocked counts the replies that are kept for an absent client against the listener's limit.
func (p *peer) noteHeldLocked() {
	if p.link != nil {
		return
	}
	var n int64
	for _, s := range p.slots {
		if s.kept != nil {
			n += s.kept.charged
		}
	}
	p.session.SetHeld(n)
}

func (p *peer) Receive(l *link.Link, msg []byte) {
	x := exchanges.Get().(*exchange)
	body, err := x.header.Parse(msg)
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.link != l || p.deaf {
		return
	}
	p.count.bytesReceived += uint64(len(msg))
	x.peer, x.link, x.remote = p, l, p.remote
	switch h := &x.header; {
	case p.foreign:
		err = p.foreignCallLocked(x, msg, body, err)
	case err != nil:
	case h.Proc == codec.ProcControl:
		err = p.controlLocked(body)
		x.recycle()
	case h.Proc == codec.ProcAck:
		p.controlBusy = false
		x.recycle()
	case h.Proc == codec.ProcError || h.Proc == codec.ProcOutcome:
		err = nonsense("a client sent an answer")
	default:
		err = p.callLocked(x, body)
	}
	if err != nil {
		p.deaf = true
		l.Fail(err)
	}
}

// callLocked takes an xprt client's call, resend or abandonment.
func (p *peer) callLocked(x *exchange, body []byte) error {
	xid := x.header.XID
	i := codec.XIDSlot(xid)
	if i >= p.srv.cfg.Credits {
		return nonsense("the XID %#x is not in one of the %d slots", xid, p.srv.cfg.Credits)
	}
	for len(p.slots) <= i {
		p.slots = append(p.slots, &slot{xid: codec.SlotXID(len(p.slots))})
	}
	s := p.slots[i]
	if s.waiter != nil || xid != s.xid && (xid != codec.NextXID(s.xid) || s.running != nil) {
		return nonsense("the XID %#x is out of turn after %#x", xid, s.xid)
	}
	x.slot, s.waiter, x.cancelled = s, x, x.header.Proc == codec.ProcAbandon
	switch {
	case xid == s.xid:
		if !x.cancelled && !s.fetching {
			p.count.resends++
		}
		if s.running == nil {
			p.answerLocked(x, s.kept)
		} else if x.cancelled {
			s.running.cancel()
		}
	case x.cancelled:
		p.forgetLocked(s)
		s.xid = xid
		p.answerLocked(x, nil)
	default:
		p.forgetLocked(s)
		p.scheduleLocked(x, body)
	}
	return nil
}

// foreignCallLocked takes any message of a foreign client. bad is the error of parsing it.
func (p *peer) foreignCallLocked(x *exchange, msg, body []byte, bad error) error {
	// A call that goes unanswered during a shutdown is resent to the next server.
	if !codec.Answerable(msg) || p.srv.closing.Load() {
		return nil
	}
	for _, s := range p.slots {
		if s.waiter == nil && s.running == nil {
			x.slot = s
			break
		}
	}
	if x.slot == nil {
		// Linux gives the credit of an interrupted call to the next, so allow some excess.
		if len(p.slots) >= 2*p.credits {
			return nonsense("it has %d calls in flight on %d credits", len(p.slots)+1, p.credits)
		}
		x.slot = new(slot)
		p.slots = append(p.slots, x.slot)
	}
	x.slot.waiter = x
	switch h := &x.header; {
	case h.Version != codec.RDMAVersion:
		*h = codec.RDMAHeader{
			XID: h.XID, Version: h.Version, Proc: codec.ProcError,
			Fault: codec.FaultVersion, Detail: [2]uint32{codec.RDMAVersion, codec.RDMAVersion},
		}
		p.postLocked(x)
	case bad != nil || h.Extended():
		p.faultLocked(x, codec.FaultChunk)
		p.postLocked(x)
	default:
		p.scheduleLocked(x, body)
	}
	return nil
}

// scheduleLocked hands a new call to the workers.
func (p *peer) scheduleLocked(x *exchange, body []byte) {
	x.inline, x.call = append(p.takeArgBufferLocked(), body...), new(invocation)
	if t := x.header.Timeout; t != 0 {
		x.call.ctx.deadline = time.Now().Add(time.Duration(min(t, 1<<62)))
	}
	if x.step = stepLoad; len(x.header.Reads) == 0 {
		p.beginLocked(x)
	}
	p.noteSlotLocked(x.slot)
	p.tasks.push(x)
}

// beginLocked is the moment from which a call counts as having run: all of it has arrived.
func (p *peer) beginLocked(x *exchange) {
	x.step, x.slot.xid, x.slot.running = stepRun, x.header.XID, &x.call.ctx
	p.running++
	p.count.calls++
}

func (p *peer) controlLocked(body []byte) error {
	if p.ackDue {
		return nonsense("a second control message came before the first was answered")
	}
	for p.ackDue = true; len(body) > 0; {
		n, rest, err := codec.ParseNotice(body)
		if err != nil {
			return fmt.Errorf("control message: %w", err)
		}
		if body = rest; n.Kind == codec.NoticeBye {
			p.session.MarkFinished()
		} else if i := codec.XIDSlot(n.XID); i < len(p.slots) {
			p.noticeLocked(p.slots[i], n)
		}
	}
	return nil
}

// noticeLocked ignores a notice that a reply has overtaken.
func (p *peer) noticeLocked(s *slot, n codec.Notice) {
	switch x := s.waiter; n.Kind {
	case codec.NoticeRelease:
		if s.xid == n.XID {
			p.forgetLocked(s)
		}
	case codec.NoticeCancel, codec.NoticeDeadline:
		if x == nil || x.header.XID != n.XID {
			return
		}
		// A deadline passes here a moment later by itself, and the handler should see it as one.
		if x.cancelled = true; s.running != nil && (n.Kind == codec.NoticeCancel || s.running.deadline.IsZero()) {
			s.running.cancel()
		}
	}
}

func (p *peer) Polled(l *link.Link) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.link == l {
		if p.rouseLocked(); !p.flushDue {
			p.pumpLocked()
		}
	}
}

func (p *peer) Tick(l *link.Link, probe bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.link == l {
		p.trimCrewLocked()
		p.expireFetchesLocked()
		p.watchTransfersLocked()
		if p.foreign {
			p.watchForeignLocked()
		}
		p.controlDue = p.controlDue || probe
		p.pumpLocked()
	}
}

// dismiss tells the client that the server is closing, and reports whether its session may be ended
// without its goodbye.
func (p *peer) dismiss() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.link != nil && !p.foreign {
		p.controlDue = p.controlDue || !p.told
		p.pumpLocked()
		return false
	}
	for _, s := range p.slots {
		if s.running != nil || s.waiter != nil || s.kept != nil {
			return false
		}
	}
	if p.idleAt.IsZero() {
		p.idleAt = time.Now()
	}
	if p.link == nil {
		return time.Since(p.idleAt) >= absentLinger
	}
	return p.transfers == 0 && time.Since(p.idleAt) >= foreignLinger
}
