package soft

import "github.com/goxprt/xprt/verbs"

// A transmitter is the sending half of a tcpLink, under sq.mu. It takes frames in turn from the
// send queue and from the answers owed to the peer's Reads, so that neither starves the other.
type transmitter struct {
	answers    ring[header] // the peer's Reads
	reads      int          // this side's Reads in progress
	offset     int          // bytes written of the first frame
	answerNext bool         // whose turn it is; with an offset, whose frame that is
	blocked    bool         // the socket is full, or broken and not yet read to its end
	down       bool         // nothing more will be sent
}

func (l *tcpLink) transmitLocked() {
	q, tx := l.q, &l.tx
	if tx.down {
		l.discardLocked()
		return
	}
	for l.sock != nil && !q.failed.Load() {
		l.runLocalLocked() // even if blocked: an invalidation must not wait for a peer that does not read
		if tx.blocked || q.failed.Load() || q.sq.sent == q.sq.wqes.len() && tx.answers.len() == 0 {
			return
		}
		b := q.cq.getBatch()
		again := l.gatherLocked(b)
		if b.size > 0 {
			n := l.sock.write(b.seal())
			b.unpin()
			l.advanceLocked(b, n)
			if again = true; n < b.size {
				tx.blocked = true
				l.sock.want(!l.rx.stalled, true)
			}
		}
		q.cq.putBatch(b)
		if !again {
			return
		}
	}
}

// writable continues after the socket was full.
func (l *tcpLink) writable() {
	q := l.q
	q.sq.mu.Lock()
	if l.sock != nil && l.tx.blocked {
		l.tx.blocked = false
		l.transmitLocked()
		if !l.tx.blocked {
			l.sock.want(!l.rx.stalled, false)
		}
	}
	q.sq.mu.Unlock()
	q.settle()
}

// runLocalLocked runs the binds and invalidations that are next, and completes all that it can.
func (l *tcpLink) runLocalLocked() {
	q, sq := l.q, &l.q.sq
	for sq.sent < sq.wqes.len() {
		e := sq.wqes.at(sq.sent)
		if e.status != verbs.StatusOK || e.op != verbs.OpBind && e.op != verbs.OpInvalidate {
			break
		}
		if e.status = q.runLocal(e); e.status == verbs.StatusOK {
			sq.sent++
		}
	}
	l.completeSentLocked()
	if sq.wqes.len() > 0 && sq.wqes.at(0).status != verbs.StatusOK {
		q.failSendLocked(sq.wqes.at(0).status)
	}
}

// completeSentLocked completes requests up to the oldest Read, which its answer completes.
func (l *tcpLink) completeSentLocked() {
	for sq := &l.q.sq; sq.sent > 0 && sq.wqes.at(0).op != verbs.OpRead; {
		l.q.completeSendLocked(verbs.StatusOK)
	}
}

// gatherLocked fills b with the next frames. It reports whether it found a request to be faulty.
func (l *tcpLink) gatherLocked(b *batch) (faulty bool) {
	q, tx, sq := l.q, &l.tx, &l.q.sq
	next, answered, reads := sq.sent, 0, tx.reads
	skip, answer := tx.offset, tx.answerNext
	for end := sq.wqes.len(); !b.full() && (next < end || answered < tx.answers.len()); answer = !answer {
		if answer && answered < tx.answers.len() {
			r := tx.answers.at(answered)
			g, mem := q.pinRemote(r.rkey, r.addr, int(r.length), verbs.AccessRemoteRead)
			if g == nil { // revoked since the request came
				if b.size == 0 {
					l.abandonLocked()
				}
				break
			}
			b.add(&header{kind: frameResponse, length: r.length}, mem, g, skip)
			answered, skip = answered+1, 0
		} else if !answer && next < end {
			e := sq.wqes.at(next)
			was := e.status
			if l.addRequestLocked(b, e, skip, &reads) {
				next, skip = next+1, 0
				continue
			}
			faulty, end = e.status != was, next
			if skip > 0 { // nothing can follow half a frame
				break
			}
		}
	}
	return faulty
}

// addRequestLocked adds e to b, unless it must wait, is local or is faulty.
func (l *tcpLink) addRequestLocked(b *batch, e *sendWQE, skip int, reads *int) bool {
	q := l.q
	h := header{length: uint32(len(e.buf)), rkey: e.rkey, addr: e.addr}
	switch {
	case e.status != verbs.StatusOK:
		return false
	case e.op == verbs.OpSend:
		h.kind = frameSend
	case e.op == verbs.OpWrite:
		h.kind = frameWrite
	case e.op == verbs.OpRead && q.sq.maxReads == 0:
		e.status = verbs.StatusRemoteInvalid
		return false
	case e.op == verbs.OpRead && *reads < q.sq.maxReads:
		h.kind = frameRead
		*reads++
	default:
		return false
	}
	g, ok := q.pinBuf(e)
	if !ok {
		e.status = verbs.StatusLocalProtection
		return false
	}
	b.add(&h, e.buf[:h.payload()], g, skip)
	return true
}

// abandonLocked gives up on a Read that can no longer be answered. The peer reads the end of the
// stream and hangs up.
func (l *tcpLink) abandonLocked() {
	l.q.fail()
	l.sock.closeWrite()
}

// advanceLocked accounts for the first n bytes of b.
func (l *tcpLink) advanceLocked(b *batch, n int) {
	tx, sq := &l.tx, &l.q.sq
	for _, f := range b.frames {
		tx.answerNext = f.kind == frameResponse
		if n < f.size {
			tx.offset += n
			break
		}
		n -= f.size
		tx.offset, tx.answerNext = 0, !tx.answerNext
		switch f.kind {
		case frameResponse:
			tx.answers.pop()
		case frameRead:
			tx.reads++
			sq.sent++
		default:
			sq.sent++
		}
	}
	l.completeSentLocked()
}

// discardLocked deals with requests after the disconnect.
func (l *tcpLink) discardLocked() {
	for q := l.q; q.sq.wqes.len() > 0 && !q.failed.Load(); {
		status := verbs.StatusRetryExceeded
		switch e := q.sq.wqes.at(0); {
		case e.status != verbs.StatusOK:
			status = e.status
		case e.op == verbs.OpBind || e.op == verbs.OpInvalidate:
			status = q.runLocal(e)
		case e.op != verbs.OpRead && q.dev.traits.LateSuccess:
			status = verbs.StatusOK
		}
		if status == verbs.StatusOK {
			q.completeSendLocked(status)
		} else {
			q.failSendLocked(status)
		}
	}
}
