package soft

import "github.com/goxprt/xprt/verbs"

const (
	stageSize   = 64 << 10
	directAbove = 8 << 10 // larger payloads are read straight into place
	lookAhead   = 128     // bytes staged at a time among such payloads: the next header, and little more
	readBudget  = 1 << 20 // bytes from one link before the next gets its turn
)

// A receiver is the receiving half of a tcpLink, under rq.mu. It keeps no buffer between calls,
// unless a message is waiting for a receive.
type receiver struct {
	frame   header
	open    bool   // frame's payload is arriving
	placed  int    // bytes of it so far
	into    []byte // a frameResponse's destination
	lkey    uint32 // its key
	landing []byte // and where its bytes go first
	bulk    bool   // the last payload was large
	kick    bool   // a frame has given the transmitter work, which one write will do for all
	partial [paddedHeader]byte
	have    int    // bytes in partial
	stalled bool   // frame waits for a receive; changed under both locks
	held    []byte // what was read beyond its header, at most stageSize
}

// readable reads and places what has arrived, with stage as scratch space. Unless hungUp, it takes
// a short read to mean that there is no more. It reports whether it stopped before that.
func (l *tcpLink) readable(stage []byte, hungUp bool) (more bool) {
	q := l.q
	q.rq.mu.Lock()
	got := 0
	for more = true; more && got < readBudget; {
		if hungUp && l.rx.stalled { // also if it stalled just now: a hang-up is announced only once
			l.hangUpLocked()
		}
		if l.sock == nil || len(l.rx.held) >= stageSize {
			more = false
			break
		}
		n, filled := l.readLocked(stage)
		got, more = got+n, filled || hungUp && n > 0
	}
	l.kickLocked()
	q.rq.mu.Unlock()
	q.settle()
	return more
}

// readLocked makes one read, and reports whether that filled all the room it had.
func (l *tcpLink) readLocked(stage []byte) (n int, filled bool) {
	rx := &l.rx
	var g *grant
	var direct []byte
	if rx.stalled { // reading on a little lets a pumpedSocket come to the end of the stream
		stage = stage[:stageSize-len(rx.held)]
	} else if rx.bulk {
		stage = stage[:lookAhead]
		if rx.open && !l.q.failed.Load() {
			if g, direct = l.pinPayloadLocked(); g == nil {
				return 0, false
			}
			direct = direct[:min(len(direct), readBudget)]
		}
	}
	n, ok := l.sock.read(direct, stage)
	g.unpin()
	if !ok {
		l.hangUpLocked()
		return 0, false
	}
	placed := min(n, len(direct))
	if placed > 0 {
		l.placedLocked(placed)
	}
	l.consumeLocked(stage[:n-placed])
	return n, n == len(direct)+len(stage)
}

// kickLocked answers the peer's Reads, and sends those of this side's that others had held up.
func (l *tcpLink) kickLocked() {
	if l.rx.kick {
		l.rx.kick = false
		l.q.sq.mu.Lock()
		l.transmitLocked()
		l.q.sq.mu.Unlock()
	}
}

// consumeLocked works through staged bytes.
func (l *tcpLink) consumeLocked(b []byte) {
	q, rx := l.q, &l.rx
	for len(b) > 0 && l.sock != nil {
		switch {
		case q.failed.Load():
			l.refuseLocked(verbs.StatusRetryExceeded)
		case rx.stalled:
			rx.held, b = append(rx.held, b...), nil
		case rx.open:
			if g, mem := l.pinPayloadLocked(); g != nil {
				n := copy(mem, b)
				g.unpin()
				b = b[n:]
				l.placedLocked(n)
			}
		default:
			n, whole := l.headerLocked(b)
			if b = b[n:]; whole {
				rx.kick = rx.kick || rx.frame.kind == frameRead
				l.beginLocked()
			}
		}
	}
}

// headerLocked takes n bytes of b towards the next header.
func (l *tcpLink) headerLocked(b []byte) (n int, whole bool) {
	rx := &l.rx
	had := rx.have
	if had > 0 {
		b = rx.partial[:had+copy(rx.partial[had:], b)]
	}
	switch size := rx.frame.parse(b); {
	case size > 0:
		rx.have = 0
		return size - had, true
	case size < 0:
		l.refuseLocked(verbs.StatusOther)
		return 0, false
	}
	rx.have = copy(rx.partial[:], b)
	return rx.have - had, false
}

// beginLocked acts on a header.
func (l *tcpLink) beginLocked() {
	q, rx := l.q, &l.rx
	q.hear()
	status := verbs.StatusOK
	switch rx.frame.kind {
	case frameSend:
		var r *recvWQE
		r, status = q.claimRecvLocked(rx.frame.payload())
		if l.setStalledLocked(r == nil && status == verbs.StatusOK); rx.stalled {
			return
		}
	case frameWrite:
	case frameRead:
		status = l.queueAnswerLocked()
	case frameResponse:
		status = l.matchReadLocked()
	case frameTerminate:
		q.sq.mu.Lock()
		if !q.failed.Load() {
			q.failSendLocked(terminateCodes[rx.frame.code])
		}
		q.sq.mu.Unlock()
		l.hangUpLocked()
		return
	case frameClose:
		l.hangUpLocked()
		return
	}
	if status != verbs.StatusOK {
		l.refuseLocked(status)
		return
	}
	rx.open, rx.placed, rx.bulk = true, 0, rx.frame.payload() > directAbove
	if rx.frame.payload() == 0 {
		l.placedLocked(0)
	}
}

func (l *tcpLink) setStalledLocked(stalled bool) {
	if l.rx.stalled != stalled {
		l.q.sq.mu.Lock()
		l.rx.stalled = stalled
		l.sock.want(!stalled, l.tx.blocked)
		l.q.sq.mu.Unlock()
	}
}

func (l *tcpLink) queueAnswerLocked() verbs.Status {
	q, h := l.q, &l.rx.frame
	q.sq.mu.Lock()
	defer q.sq.mu.Unlock()
	if l.tx.answers.len() >= q.rq.maxReads {
		return verbs.StatusRemoteInvalid
	}
	g, _ := q.pinRemote(h.rkey, h.addr, int(h.length), verbs.AccessRemoteRead)
	if g == nil {
		return verbs.StatusRemoteAccess
	}
	g.unpin()
	*l.tx.answers.push() = *h
	return verbs.StatusOK
}

// matchReadLocked finds the Read that a response answers, which is the oldest request.
func (l *tcpLink) matchReadLocked() verbs.Status {
	q, rx := l.q, &l.rx
	q.sq.mu.Lock()
	defer q.sq.mu.Unlock()
	if q.sq.sent == 0 || len(q.sq.wqes.at(0).buf) != rx.frame.payload() {
		return verbs.StatusOther
	}
	e := q.sq.wqes.at(0)
	rx.into, rx.lkey, rx.landing = e.buf, e.lkey, e.landing
	return verbs.StatusOK
}

// pinPayloadLocked returns where the rest of the payload goes, or ends the link and returns nil.
func (l *tcpLink) pinPayloadLocked() (g *grant, mem []byte) {
	q, rx := l.q, &l.rx
	status := verbs.StatusOther
	switch h := &rx.frame; h.kind {
	case frameSend:
		r := q.rq.wqes.at(0)
		g, mem = q.pinRecvLocked(r), r.buf[:h.length]
	case frameWrite:
		status = verbs.StatusRemoteAccess
		g, mem = q.pinRemote(h.rkey, h.addr, int(h.length), verbs.AccessRemoteWrite)
	default:
		if g, mem = q.pd.pinLocal(rx.lkey, rx.into, verbs.AccessLocalWrite), rx.landing; g == nil {
			q.sq.mu.Lock()
			q.failSendLocked(verbs.StatusLocalProtection)
			q.sq.mu.Unlock()
		}
	}
	if g == nil {
		l.refuseLocked(status)
		return nil, nil
	}
	return g, mem[rx.placed:]
}

// placedLocked accounts for n more bytes of the payload.
func (l *tcpLink) placedLocked(n int) {
	q, rx := l.q, &l.rx
	if rx.placed += n; rx.placed < rx.frame.payload() {
		return
	}
	rx.open = false
	switch rx.frame.kind {
	case frameSend:
		q.completeRecvLocked(verbs.StatusOK, rx.placed)
	case frameResponse:
		rx.into, rx.landing, rx.kick = nil, nil, true
		q.sq.mu.Lock()
		l.tx.reads--
		q.completeSendLocked(verbs.StatusOK)
		l.completeSentLocked()
		q.sq.mu.Unlock()
	default:
	}
}

func (l *tcpLink) resume() {
	q, rx := l.q, &l.rx
	q.rq.mu.Lock()
	stalled := rx.stalled
	switch {
	case !stalled:
	case q.failed.Load():
		l.refuseLocked(verbs.StatusRetryExceeded)
	default:
		if l.beginLocked(); !rx.stalled {
			held := rx.held
			rx.held = nil
			l.consumeLocked(held)
			l.kickLocked()
		}
	}
	q.rq.mu.Unlock()
	if stalled {
		q.settle()
	}
}
