package rpcstream

import (
	"encoding/binary"
	"sync"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/fifo"
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/internal/rpcwire"
)

// An exchange is an [rpcwire.Exchange] with the fetching of its call, and its answer.
type exchange struct {
	rpcwire.Exchange
	phase   phase
	size    int    // of the call, or unknownSize
	message []byte // where the call goes, once it is granted

	header       codec.RecordHeader
	stream, data []byte
	lent         bool // they are written from where they are, and WriteLocked waits for that
}

var exchanges = sync.Pool{New: func() any { return new(exchange) }}

// A serveHalf is the [rpcwire.ServeWire] of a stream. load.go has the fetching of large calls.
type serveHalf struct {
	*Stream
	service  rpcwire.Service
	closing  *atomic.Bool // the server is
	progress atomic.Int64 // rises while large calls arrive

	large      map[uint32]*exchange // the calls that have not all arrived, by XID
	outbox     fifo.Queue[*exchange]
	unanswered int
	detached   bool        // so the writer has ended
	told       bool        // that the server is closing
	tick       *time.Timer // nil unless one is due
}

// OpenService returns the wire that brings the peer's calls to service. While closing is set, a foreign
// client's calls are dropped, for it to send to the next server.
func (s *Stream) OpenService(service rpcwire.Service, closing *atomic.Bool) rpcwire.ServeWire {
	s.serves = &serveHalf{Stream: s, service: service, closing: closing, large: make(map[uint32]*exchange)}
	return s.serves
}

func (v *serveHalf) newExchangeLocked(xid uint32) *exchange {
	x := exchanges.Get().(*exchange)
	x.XID, x.Outer = xid, x
	v.unanswered++
	return x
}

// takeLocked takes a short record of an xprt caller.
func (v *serveHalf) takeLocked(h codec.RecordHeader, body []byte) error {
	defer v.service.PolledLocked()
	if h.Kind == codec.RecordNotice {
		v.withdrawLocked(v.large[h.XID])
		v.service.NoticeLocked(codec.Notice{Kind: codec.NoticeKind(h.Code), XID: h.XID})
		return nil
	}
	x := v.newExchangeLocked(h.XID)
	x.Timeout, x.TakesData = rpcwire.Timeout(h.Timeout), h.Code&codec.CodeTakesData != 0
	if h.Kind == codec.RecordAnnounce {
		if int64(h.Size) > v.in.limit || len(body) > 0 || v.large[h.XID] != nil {
			return rpcwire.ProtocolError("it announces a call of %d bytes, which is over the limit or out of turn", h.Size)
		}
		v.expectLocked(x, int(h.Size))
	}
	return v.service.SlotCallLocked(&x.Exchange, body)
}

// takePlain takes a foreign client's record. Such a client knows no credits, so it is not read while it
// has its fill of calls, or while a large one waits for memory.
func (v *serveHalf) takePlain() error {
	if !codec.IsCall(v.head) {
		return rpcwire.ProtocolError("a record is not an RPC call")
	}
	if v.closing.Load() {
		return v.in.skip()
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	for v.unanswered >= int(v.cfg.State.Slots) && v.cause == nil {
		v.changed.Wait()
	}
	if v.cause != nil {
		return v.cause
	}
	v.traffic.Received += uint64(len(v.head))
	x := v.newExchangeLocked(binary.BigEndian.Uint32(v.head))
	switch {
	case v.in.ended():
	case v.in.last:
		v.expectLocked(x, int(v.in.size))
	default:
		v.expectLocked(x, unknownSize)
	}
	v.service.PlainCallLocked(&x.Exchange, v.head)
	v.service.PolledLocked()
	if v.in.ended() {
		return nil
	}
	return v.awaitGrantLocked(x)
}

func (v *serveHalf) Block(n int) (*region.Block, error) { return v.cfg.Blocks.Get(n, v.cfg.Serial) }

func (v *serveHalf) AnswerLocked(asked *rpcwire.Exchange, reply *rpcwire.Reply) (write bool) {
	x := asked.Outer.(*exchange)
	v.withdrawLocked(x)
	switch {
	case x.Cancelled:
		v.fault(x, codec.FaultCancelled, nil)
	case reply == nil:
		v.fault(x, codec.FaultLost, nil)
	case reply.Fault != 0:
		v.fault(x, reply.Fault, reply.Stream)
	default:
		x.header = codec.RecordHeader{Kind: codec.RecordReply, XID: x.XID, Size: uint32(len(reply.Data))}
		x.stream, x.data = reply.Stream, reply.Data
	}
	x.lent = len(x.stream)+len(x.data) > batchSize
	if !x.lent {
		v.outbox.Push(x)
	}
	return x.lent
}

// fault makes x's answer a fault, or for a foreign client the nearest status.
func (v *serveHalf) fault(x *exchange, fault codec.Fault, text []byte) {
	if !v.Foreign {
		x.header, x.stream = codec.RecordHeader{Kind: codec.RecordOutcome, XID: x.XID, Code: uint32(fault)}, text
		return
	}
	reply := codec.ReplyHeader{XID: x.XID, Status: codec.SystemError}
	if fault == codec.FaultChunk {
		reply.Status = codec.GarbageArgs
	}
	x.stream = reply.Append(nil)
}

func (v *serveHalf) WriteLocked(asked *rpcwire.Exchange, _ *rpcwire.Reply) (moving bool) {
	x := asked.Outer.(*exchange)
	v.outbox.Push(x)
	v.PumpLocked()
	for x.lent && !v.detached {
		v.changed.Wait()
	}
	return false
}

// addLocked adds an answer to b if there is one, and reports whether there was.
func (v *serveHalf) addLocked(b *batch) bool {
	if v.outbox.Len() == 0 {
		return false
	}
	x := v.outbox.Pop()
	v.startRecord(b, x.header, len(x.stream)+len(x.data))
	b.answers = true
	if x.lent {
		b.large = x
	} else {
		b.bytes = append(append(b.bytes, x.stream...), x.data...)
	}
	v.service.AnsweredLocked(&x.Exchange, true) // now, since the slot's next call may come before the write returns
	v.unanswered--
	v.changed.Broadcast()
	if x.phase == whole && !x.lent { // else another goroutine may still look at it
		*x = exchange{}
		exchanges.Put(x)
	}
	return true
}

func (v *serveHalf) NotifyLocked(n codec.Notice) { v.noticeLocked(n) }

func (v *serveHalf) AnnounceClosingLocked() (inUse bool) {
	if !v.Foreign && !v.told {
		v.told = true
		v.noticeLocked(codec.Notice{Kind: codec.NoticeClosing})
	}
	return v.unanswered > 0 || v.writing || !v.Foreign && v.Connected()
}

func (v *serveHalf) RequestTickLocked() {
	if v.tick != nil {
		return
	}
	v.tick = time.AfterFunc(time.Second, func() {
		v.mu.Lock()
		defer v.mu.Unlock()
		if v.cause == nil {
			v.tick = nil
			v.service.TickLocked()
		}
	})
}

func (v *serveHalf) detachLocked() {
	if v.tick != nil {
		v.tick.Stop()
	}
	v.detached = true
	v.changed.Broadcast()
	v.service.DetachedLocked()
}
