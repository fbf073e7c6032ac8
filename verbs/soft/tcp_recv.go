package soft

import "github.com/goxprt/xprt/verbs"

const (
	stageSize    = 64 << 10
	inPlaceAbove = 8 << 10 // larger payloads are read straight into place
	lookAhead    = 128     // bytes staged at a time between such payloads: the next header, and little more
	readBudget   = 1 << 20 // bytes from one link before the next gets its turn
)

// A receiver is the receiving half of a tcpLink, under rq.mu. It keeps no buffer between calls,
// unless a message is waiting for a receive.
type receiver struct {
	frame       header
	open        bool   // frame's payload is arriving
	placed      int    // bytes of it so far
	into        []byte // the buffer of the Read that a frameResponse is for
	lkey        uint32 // that buffer's key
	readDst     []byte // where the response is placed, as in sendWQE
	bulk        bool   // the last payload was large
	transmitDue bool   // a frame has given the transmitter work; it is put off so that one write does it all
	// partial collects a header that is split between reads.
	partial [paddedHeader]byte
	have    int    // bytes in partial
	stalled bool   // frame waits for a receive to be posted; changed under both locks
	held    []byte // what was read beyond a stalled frame's header, at most stageSize bytes
}

// readable reads and places what has arrived, using stage as the staging buffer. It stops at the first
// short read, or with hungUp at the end of the stream. It returns true if readBudget ran out first.
func (l *tcpLink) readable(stage []byte, hungUp bool) (more bool) {
	q := l.q
	q.rq.mu.Lock()
	got := 0
	for more = true; more && got < readBudget; {
		if hungUp && l.rx.stalled { // checked in each pass, because a hang-up is announced only once
			l.hangUpLocked()
		}
		if l.sock == nil || len(l.rx.held) >= stageSize {
			more = false
			break
		}
		n, filled := l.readLocked(stage)
		got, more = got+n, filled || hungUp && n > 0
	}
	l.transmitDueLocked()
	q.rq.mu.Unlock()
	q.flushIfFailed()
	return more
}

// readLocked makes one read, and reports whether that filled all the room it had.
func (l *tcpLink) readLocked(stage []byte) (n int, filled bool) {
	rx := &l.rx
	var mk *mkey
	var target []byte
	// A stalled link reads a little further, so that a portableSocket can see the end of the stream.
	if rx.stalled {
		stage = stage[:stageSize-len(rx.held)]
	} else if rx.bulk {
		stage = stage[:lookAhead]
		if rx.open && !l.q.failed.Load() {
			if mk, target = l.acquirePayloadLocked(); mk == nil {
				return 0, false
			}
			target = target[:min(len(target), readBudget)]
		}
	}
	n, ok := l.sock.read(target, stage)
	mk.release()
	if !ok {
		l.hangUpLocked()
		return 0, false
	}
	placed := min(n, len(target))
	if placed > 0 {
		l.placedLocked(placed)
	}
	l.consumeLocked(stage[:n-placed])
	return n, n == len(target)+len(stage)
}

// transmitDueLocked sends the responses to the peer's Reads, and this side's Reads that were waiting
// for earlier ones to finish.
func (l *tcpLink) transmitDueLocked() {
	if l.rx.transmitDue {
		l.rx.transmitDue = false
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
			if mk, mem := l.acquirePayloadLocked(); mk != nil {
				n := copy(mem, b)
				mk.release()
				b = b[n:]
				l.placedLocked(n)
			}
		default:
			n, whole := l.parseHeaderLocked(b)
			if b = b[n:]; whole {
				rx.transmitDue = rx.transmitDue || rx.frame.kind == frameRead
				l.beginFrameLocked()
			}
		}
	}
}

// parseHeaderLocked consumes n bytes of b for the next header, and reports whether that is now whole.
func (l *tcpLink) parseHeaderLocked(b []byte) (n int, whole bool) {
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

// beginFrameLocked acts on the header in rx.frame.
func (l *tcpLink) beginFrameLocked() {
	q, rx := l.q, &l.rx
	q.allowSending()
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
		status = l.queueResponseLocked()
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
	rx.open, rx.placed, rx.bulk = true, 0, rx.frame.payload() > inPlaceAbove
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

func (l *tcpLink) queueResponseLocked() verbs.Status {
	q, h := l.q, &l.rx.frame
	q.sq.mu.Lock()
	defer q.sq.mu.Unlock()
	if l.tx.responses.len() >= q.rq.maxReads {
		return verbs.StatusRemoteInvalid
	}
	mk, _ := q.acquireRemote(h.rkey, h.addr, int(h.length), verbs.AccessRemoteRead)
	if mk == nil {
		return verbs.StatusRemoteAccess
	}
	mk.release()
	*l.tx.responses.push() = *h
	return verbs.StatusOK
}

// matchReadLocked finds the Read that a response is for. It must be the oldest request.
func (l *tcpLink) matchReadLocked() verbs.Status {
	q, rx := l.q, &l.rx
	q.sq.mu.Lock()
	defer q.sq.mu.Unlock()
	if q.sq.sent == 0 || len(q.sq.wqes.at(0).buf) != rx.frame.payload() {
		return verbs.StatusOther
	}
	e := q.sq.wqes.at(0)
	rx.into, rx.lkey, rx.readDst = e.buf, e.lkey, e.readDst
	return verbs.StatusOK
}

// acquirePayloadLocked acquires the memory for the rest of the payload, or ends the link and returns
// nil.
func (l *tcpLink) acquirePayloadLocked() (mk *mkey, mem []byte) {
	q, rx := l.q, &l.rx
	status := verbs.StatusOther
	switch h := &rx.frame; h.kind {
	case frameSend:
		r := q.rq.wqes.at(0)
		mk, mem = q.acquireRecvLocked(r), r.buf[:h.length]
	case frameWrite:
		status = verbs.StatusRemoteAccess
		mk, mem = q.acquireRemote(h.rkey, h.addr, int(h.length), verbs.AccessRemoteWrite)
	default:
		if mk, mem = q.pd.acquireLocal(rx.lkey, rx.into, verbs.AccessLocalWrite), rx.readDst; mk == nil {
			q.sq.mu.Lock()
			q.failSendLocked(verbs.StatusLocalProtection)
			q.sq.mu.Unlock()
		}
	}
	if mk == nil {
		l.refuseLocked(status)
		return nil, nil
	}
	return mk, mem[rx.placed:]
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
		rx.into, rx.readDst, rx.transmitDue = nil, nil, true
		q.sq.mu.Lock()
		l.tx.reads--
		q.completeSendLocked(verbs.StatusOK)
		l.completeSentLocked()
		q.sq.mu.Unlock()
	default:
	}
}

func (l *tcpLink) retryRecv() {
	q, rx := l.q, &l.rx
	q.rq.mu.Lock()
	stalled := rx.stalled
	switch {
	case !stalled:
	case q.failed.Load():
		l.refuseLocked(verbs.StatusRetryExceeded)
	default:
		if l.beginFrameLocked(); !rx.stalled {
			held := rx.held
			rx.held = nil
			l.consumeLocked(held)
			l.transmitDueLocked()
		}
	}
	q.rq.mu.Unlock()
	if stalled {
		q.flushIfFailed()
	}
}
