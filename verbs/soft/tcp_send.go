package soft

import "github.com/goxprt/xprt/verbs"

// A transmitter is the sending half of a tcpLink, under sq.mu. It alternates between the send queue
// and the responses to the peer's Reads, so that neither starves the other.
type transmitter struct {
	responses    ring[header] // the peer's Reads that are still to get a response
	reads        int          // this side's Reads in progress
	offset       int          // bytes written of the first frame
	responseNext bool         // the next frame, or the partly written one, is a response
	blocked      bool         // the socket is full, or broken and not yet read to its end
	down         bool         // nothing more will be sent
}

func (l *tcpLink) transmitLocked() {
	q, tx := l.q, &l.tx
	if tx.down {
		l.discardLocked()
		return
	}
	for l.sock != nil && !q.failed.Load() {
		l.runLocalLocked() // even if blocked: an invalidation must not wait for a peer that does not read
		if tx.blocked || q.failed.Load() || q.sq.sent == q.sq.wqes.len() && tx.responses.len() == 0 {
			return
		}
		b := q.cq.getBatch()
		again := l.gatherLocked(b)
		if b.size > 0 {
			n := l.sock.write(b.seal())
			b.release()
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
	q.flushIfFailed()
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

// completeSentLocked completes the sent requests up to the oldest Read, which must wait for its
// response.
func (l *tcpLink) completeSentLocked() {
	for sq := &l.q.sq; sq.sent > 0 && sq.wqes.at(0).op != verbs.OpRead; {
		l.q.completeSendLocked(verbs.StatusOK)
	}
}

// gatherLocked fills b with the next frames. It reports whether it found a request to be faulty.
func (l *tcpLink) gatherLocked(b *batch) (faulty bool) {
	q, tx, sq := l.q, &l.tx, &l.q.sq
	next, responded, reads := sq.sent, 0, tx.reads
	skip, response := tx.offset, tx.responseNext
	for end := sq.wqes.len(); !b.full() && (next < end || responded < tx.responses.len()); response = !response {
		if response && responded < tx.responses.len() {
			r := tx.responses.at(responded)
			mk, mem := q.acquireRemote(r.rkey, r.addr, int(r.length), verbs.AccessRemoteRead)
			if mk == nil { // revoked since the request came
				if b.size == 0 {
					l.abandonLocked()
				}
				break
			}
			b.add(&header{kind: frameResponse, length: r.length}, mem, mk, skip)
			responded, skip = responded+1, 0
		} else if !response && next < end {
			e := sq.wqes.at(next)
			was := e.status
			if l.addRequestLocked(b, e, skip, &reads) {
				next, skip = next+1, 0
				continue
			}
			faulty, end = e.status != was, next
			if skip > 0 { // no other frame may be written in the middle of this one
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
	mk, ok := q.acquireBuf(e)
	if !ok {
		e.status = verbs.StatusLocalProtection
		return false
	}
	b.add(&h, e.buf[:h.payload()], mk, skip)
	return true
}

// abandonLocked gives up on a response whose key was revoked. The peer reads the end of the stream and
// hangs up.
func (l *tcpLink) abandonLocked() {
	l.q.fail()
	l.sock.closeWrite()
}

// advanceLocked accounts for the first n bytes of b.
func (l *tcpLink) advanceLocked(b *batch, n int) {
	tx, sq := &l.tx, &l.q.sq
	for _, f := range b.frames {
		tx.responseNext = f.kind == frameResponse
		if n < f.size {
			tx.offset += n
			break
		}
		n -= f.size
		tx.offset, tx.responseNext = 0, !tx.responseNext
		switch f.kind {
		case frameResponse:
			tx.responses.pop()
		case frameRead:
			tx.reads++
			sq.sent++
		default:
			sq.sent++
		}
	}
	l.completeSentLocked()
}

// discardLocked completes the requests that are queued after a disconnect, without sending them.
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
