package rpc

import (
	"cmp"
	"errors"
	"slices"
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/sendctx"
	"github.com/goxprt/xprt/verbs"
)

// slowestRate is the bytes a second below which a transfer may count as stalled.
const slowestRate = 1 << 20

// maxRequest is the largest Read or Write that every device takes: bnxt_re takes no more.
const maxRequest = 1 << 30

var errStalled = errors.New("an RDMA transfer made no progress for Config.PeerTimeout")

// A transfer is the RDMA Reads or Writes of an exchange. A worker registers the memory, waits while
// they run and lets go of it, so memory is pinned only while it moves. It is guarded by the peer's mu.
type transfer struct {
	signal      link.Signal
	claims      [2]claim
	wrs         []verbs.SendWR
	posted      int  // of wrs
	outstanding int  // completions to come
	queued      bool // in the outbox, and a worker waits for it
	failed      bool
}

// addTo adds the work requests that fit, each with a completion of its own. A later one does not show
// that a Read's data has arrived, nor on siw that an unsignalled Write's source is free: TCP goes on
// sending from those very pages.
func (x *exchange) addTo(ring *sendctx.Ring) {
	wrs := x.wrs[x.posted:]
	wrs = wrs[:min(len(wrs), ring.Room())]
	for _, wr := range wrs {
		ring.Add(wr, x)
	}
	x.posted += len(wrs)
	x.outstanding += len(wrs)
}

// Completed implements [sendctx.Completer].
func (x *exchange) Completed(err error) {
	p := x.peer
	p.mu.Lock()
	defer p.mu.Unlock()
	x.failed = x.failed || err != nil
	if x.outstanding--; x.outstanding == 0 {
		x.signal.Notify()
	}
}

// moveLocked posts x.wrs, and after Writes the answer, and reports whether they all succeeded. When
// it returns the device owns none of their memory. It releases mu while it waits.
func (p *peer) moveLocked(x *exchange) bool {
	if p.link == x.link {
		x.queued = true
		p.beginTransferLocked(x)
		p.outbox.push(x)
		for p.pumpLocked(); x.queued || x.outstanding > 0; p.mu.Lock() {
			x.signal.Reset()
			p.mu.Unlock()
			x.signal.Wait(x.link, nil)
		}
		p.transfers, p.movedAt = p.transfers-1, time.Now()
	}
	moved := x.posted == len(x.wrs) && !x.failed
	x.clearTransfer()
	return moved
}

func (p *peer) beginTransferLocked(x *exchange) {
	if p.transfers++; p.transfers == 1 {
		p.movedAt, p.largest = time.Now(), 0
	}
	size := 0
	for i := range x.wrs {
		size += len(x.wrs[i].Buf)
	}
	p.largest = max(p.largest, size)
	x.link.RequestTick()
}

// watchTransfersLocked drops a link on which transfers hold pinned memory and none ends, as when the
// client posts no receive. Keepalives do not show that.
func (p *peer) watchTransfersLocked() {
	cfg := p.srv.cfg.links
	switch {
	case p.transfers == 0 || cfg.KeepAlive < 0:
	case time.Since(p.movedAt)-time.Duration(p.largest/slowestRate)*time.Second > cfg.PeerTimeout:
		p.link.Fail(errStalled)
	default:
		p.link.RequestTick()
	}
}

func (x *exchange) clearTransfer() {
	clear(x.wrs)
	x.wrs, x.posted, x.failed = x.wrs[:0], 0, false
}

// pin registers claims for the exchange's link. An error other than the limit on locked memory
// takes the link down, so that the client tries again on another.
func (x *exchange) pin(a *arena, claims []claim) error {
	err := a.pin(claims, nil, x.link.Done())
	if err != nil && !errors.Is(err, mem.ErrLimit) {
		x.link.Fail(err)
	}
	return err
}

// lackMemory makes res the answer to a call whose transfer got no memory. A foreign client would take
// that as final, so if the shortage may pass it loses its link instead, and sends the call again.
func (x *exchange) lackMemory(res *result, foreign bool, outcome string, err error) {
	lasting := x.peer.srv.floor.rulesOut(err)
	text := outcome + ": " + err.Error()
	switch {
	case foreign && !lasting:
		x.link.Fail(err)
		res.fail(codec.FaultMemory, text)
	case errors.Is(err, errNoMapping):
		header := codec.ReplyHeader{XID: x.header.XID, Status: codec.SystemError}
		res.stream = appendText(header.Append(res.stream), text)
	default:
		res.fail(codec.FaultMemory, text)
	}
}

// loadLocked returns the whole RPC message of a call that has Read chunks. If it returns nil, res
// has the answer, or the link has failed. It releases mu meanwhile.
func (p *peer) loadLocked(x *exchange, res *result) []byte {
	reads, base := x.header.Reads, x.inline
	// Chunks may come in any order, but the segments of one are joined in the order of the list.
	slices.SortStableFunc(reads, func(a, b codec.ReadSegment) int { return cmp.Compare(a.Position, b.Position) })
	long := slices.IndexFunc(reads, func(s codec.ReadSegment) bool { return s.Position != 0 })
	if long < 0 {
		long = len(reads)
	}
	if !p.canRead || long > 0 != (x.header.Proc == codec.ProcNoMsg) {
		res.fail(codec.FaultChunk, "the Read list does not suit the call or the link")
		return nil
	}
	if long > 0 { // the chunk at position zero stands for the inline part
		if base = p.readLocked(x, res, nil, reads[:long]); base == nil || long == len(reads) {
			return base
		}
	}
	return p.readLocked(x, res, base, reads[long:])
}

// readLocked returns base with the chunks of reads put in, each in its place and padded.
func (p *peer) readLocked(x *exchange, res *result, base []byte, reads []codec.ReadSegment) []byte {
	size, ok := x.lay(nil, base, reads)
	switch limit := p.srv.cfg.MaxPayload; {
	case !ok:
		res.fail(codec.FaultChunk, "the Read chunks overlap, or lie outside the call")
		return nil
	case size > int64(limit)+payloadSlack+codec.MaxCallHeader:
		res.fail(codec.FaultTooLarge, overLimit("arguments", limit))
		return nil
	}
	foreign := p.foreign
	p.mu.Unlock()
	defer p.mu.Lock()
	a := holdArena(x.link, serverSide)
	if a == nil {
		return nil
	}
	defer a.dom.Release()
	// The first chunk starts on a page: some processors copy to an odd address several times slower.
	skip := int(-reads[0].Position % headroom)
	b, err := a.get(skip+int(size), p.session.Serial())
	claims := x.claims[:1]
	if err == nil {
		x.draft.blocks, claims[0] = append(x.draft.blocks, b), claim{block: b}
		err = x.pin(a, claims)
	}
	if err != nil {
		x.lackMemory(res, foreign, "the call did not run", err)
		return nil
	}
	defer a.unpin(claims, true)
	msg := b.mem[skip:][:size]
	x.lay(msg, base, reads)

	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case x.cancelled:
		x.clearTransfer()
		res.fail(codec.FaultCancelled, "")
		return nil
	case len(x.wrs) > 0 && !p.moveLocked(x):
		x.link.Fail(sendctx.ErrFlushed) // its poller may not have got that far
		return nil
	}
	p.count.bytesReceived += uint64(size) - uint64(len(base))
	return msg
}

// lay works out where base and the chunks go in the message, and returns its size. With msg not nil
// it copies base there and lists the Reads.
func (x *exchange) lay(msg, base []byte, reads []codec.ReadSegment) (size int64, ok bool) {
	for len(reads) > 0 {
		position := reads[0].Position
		gap := int64(position) - size
		if gap < 0 || gap > int64(len(base)) {
			return 0, false
		}
		if msg != nil {
			copy(msg[size:], base[:gap])
		}
		for size, base = size+gap, base[gap:]; len(reads) > 0 && reads[0].Position == position; reads = reads[1:] {
			s := reads[0].Segment
			if msg != nil && s.Length > 0 {
				x.addRequest(verbs.OpRead, msg[size:][:s.Length], &x.claims[0], s)
			}
			size += int64(s.Length)
		}
		pad := -size & 3
		if msg != nil {
			clear(msg[size:][:pad])
		}
		size += pad
	}
	if msg != nil {
		copy(msg[size:], base)
	}
	return size + int64(len(base)), true
}

func (x *exchange) addRequest(op verbs.Opcode, buf []byte, c *claim, s codec.Segment) {
	x.wrs = appendRequests(x.wrs, op, buf, c.slab.LKey(), s)
}

// appendRequests appends the Reads or Writes that move buf from or to a segment.
func appendRequests(wrs []verbs.SendWR, op verbs.Opcode, buf []byte, lkey uint32, s codec.Segment) []verbs.SendWR {
	for piece := range slices.Chunk(buf, maxRequest) {
		wrs = append(wrs, verbs.SendWR{Op: op, Buf: piece, LKey: lkey, RKey: s.Handle, RemoteAddr: s.Offset})
		s.Offset += uint64(len(piece))
	}
	return wrs
}

// fill lists the Writes that put data in the first Write chunk and stream in the Reply chunk, and
// sets every segment's length to what it gets. Either claim may be nil.
func (x *exchange) fill(data, stream *claim) {
	for i, chunk := range x.header.Writes {
		if i > 0 {
			data = nil
		}
		x.fillChunk(chunk, data)
	}
	x.fillChunk(x.header.Reply, stream)
}

func (x *exchange) fillChunk(chunk codec.Chunk, from *claim) {
	var rest []byte
	if from != nil {
		rest = from.span
	}
	for i := range chunk {
		n := int(min(int64(len(rest)), int64(chunk[i].Length)))
		if chunk[i].Length = uint32(n); n > 0 {
			x.addRequest(verbs.OpWrite, rest[:n], from, chunk[i])
		}
		rest = rest[n:]
	}
}

// writeLocked answers x through its chunks, and ends it. It releases mu meanwhile.
func (p *peer) writeLocked(x *exchange) {
	long := x.header.Proc == codec.ProcNoMsg
	p.mu.Unlock()
	var err error
	if a := holdArena(x.link, serverSide); a != nil {
		err = p.write(x, a, long)
		a.dom.Release()
	}
	p.mu.Lock()
	if err == nil || x.link.Err() != nil || p.link != x.link {
		x.dropResultLocked()
		if x.slot.waiter != x { // else the link is going, and Detach has yet to forget it
			x.recycle()
		}
		return
	}
	excuse := newResult()
	if !x.cancelled {
		x.lackMemory(excuse, p.foreign, "the call ran, and its reply cannot be sent", err)
	}
	x.dropResultLocked()
	p.answerLocked(x, excuse)
	excuse.unrefLocked()
}

// write returns an error if it has left x to be answered with a fault.
func (p *peer) write(x *exchange, a *arena, long bool) error {
	res, claims := x.result, x.claims[:0]
	var data, stream *claim
	if len(res.data) > 0 {
		claims, data = append(claims, claim{block: res.dataBlock, span: res.data}), &x.claims[0]
	}
	if long {
		c := claim{block: res.streamBlock, span: res.stream}
		if c.block == nil { // only just too long
			var err error
			if c.block, err = a.get(len(res.stream), p.session.Serial()); err != nil {
				return err
			}
			defer c.block.release()
			c.span = c.block.mem[:copy(c.block.mem, res.stream)]
		}
		claims, stream = append(claims, c), &x.claims[len(claims)]
	}
	if err := x.pin(a, claims); err != nil {
		return err
	}
	defer a.unpin(claims, true)

	p.mu.Lock()
	defer p.mu.Unlock()
	if x.cancelled {
		return errStopped
	}
	x.fill(data, stream)
	for _, c := range claims {
		p.count.bytesSent += uint64(len(c.span))
	}
	p.moveLocked(x)
	return nil
}
