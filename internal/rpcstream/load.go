package rpcstream

import (
	"math"
	"slices"
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/internal/rpcwire"
)

// unknownSize stands for the size of a foreign client's call while more fragments are to come.
const unknownSize = -1

// A phase says how far a call has come.
type phase uint8

const (
	whole     phase = iota // it came in one short record
	expected               // it waits for memory
	granted                // it has that, and waits for the reader
	filling                // the reader is writing to its memory
	loaded                 // all of it has arrived
	withdrawn              // the rest will not come, or is not wanted
)

// expectLocked makes x a call that must be loaded. One of unknown size asks for the most that it can be.
func (v *serveHalf) expectLocked(x *exchange, size int) {
	x.phase, x.size, x.Footprint = expected, size, region.BlockSize(int64(size))
	if size == unknownSize {
		x.Footprint = v.in.limit
	}
	v.large[x.XID] = x
}

// withdrawLocked stops waiting for the rest of a call. x may be nil.
func (v *serveHalf) withdrawLocked(x *exchange) {
	if x != nil && (x.phase == expected || x.phase == granted) {
		v.settleLocked(x, withdrawn)
	}
}

func (v *serveHalf) settleLocked(x *exchange, end phase) {
	x.phase = end
	delete(v.large, x.XID)
	v.changed.Broadcast()
}

func (v *serveHalf) LoadLocked(asked *rpcwire.Exchange, _ []byte) (load rpcwire.Load) {
	x := asked.Outer.(*exchange)
	if x.size != unknownSize {
		v.mu.Unlock()
		b, err := v.Block(x.size)
		v.mu.Lock()
		if err != nil {
			return rpcwire.Load{Refusal: rpcwire.Failure(x.XID, "the call did not run: "+err.Error())}
		}
		load.Blocks[0], x.message = b, b.Bytes()[:0:x.size]
	}
	if x.phase == expected {
		v.grantLocked(x)
	}
	switch {
	case v.cause != nil:
	case x.phase == loaded:
		load.Message, x.Footprint = x.message, region.BlockSize(int64(cap(x.message)))
	default:
		load.Refusal = rpcwire.Refusal(codec.FaultCancelled, "")
	}
	return load
}

// grantLocked lets the rest of x come, and waits until the reader has no more use for its memory.
func (v *serveHalf) grantLocked(x *exchange) {
	x.phase = granted
	if v.Foreign {
		v.changed.Broadcast()
	} else {
		v.signalLocked(codec.RecordHeader{Kind: codec.RecordGrant, XID: x.XID})
	}
	if v.cfg.Patience > 0 {
		defer v.watchLocked(x).Stop()
	}
	for x.phase == filling || x.phase == granted && v.cause == nil {
		v.changed.Wait()
	}
}

// watchLocked ends the stream if x holds memory while no large call moves.
func (v *serveHalf) watchLocked(x *exchange) (watch *time.Timer) {
	seen := v.progress.Load()
	watch = time.AfterFunc(v.cfg.Patience, func() {
		v.mu.Lock()
		defer v.mu.Unlock()
		switch now := v.progress.Load(); {
		case x.phase != granted && x.phase != filling:
		case now == seen:
			v.failLocked(errStalled)
		default:
			seen = now
			watch.Reset(v.cfg.Patience)
		}
	})
	return watch
}

// awaitGrantLocked reads the rest of a foreign client's call once it has memory, or drops it if the
// call has been refused. It releases the lock meanwhile.
func (v *serveHalf) awaitGrantLocked(x *exchange) error {
	for x.phase == expected && v.cause == nil {
		v.changed.Wait()
	}
	switch {
	case v.cause != nil:
		return v.cause
	case x.phase == granted:
		return v.fillLocked(x, v.head)
	}
	v.mu.Unlock()
	defer v.mu.Lock()
	return v.in.skip()
}

// takeBody reads an xprt caller's announced call, which starts with start.
func (v *serveHalf) takeBody(xid uint32, start []byte) error {
	v.mu.Lock()
	defer v.mu.Unlock()
	x := v.large[xid]
	switch {
	case v.cause != nil: // so its memory may be gone
		return v.cause
	case x == nil || x.phase != granted || len(start) > x.size:
		return rpcwire.ProtocolError("the body of the call %#x was not granted", xid)
	}
	v.traffic.Received += uint64(len(v.head))
	return v.fillLocked(x, start)
}

// fillLocked reads the rest of the record into x's memory, behind start. It releases the lock meanwhile.
func (v *serveHalf) fillLocked(x *exchange, start []byte) error {
	x.phase = filling
	v.mu.Unlock()
	msg, err := v.readRest(append(x.message, start...), x.size)
	v.mu.Lock()
	if err != nil {
		v.failLocked(err)
	}
	v.traffic.Received += uint64(len(msg) - len(start))
	x.message = msg
	v.settleLocked(x, loaded)
	return err
}

func (v *serveHalf) readRest(msg []byte, size int) (_ []byte, err error) {
	const step = 64 << 10 // between signs of progress
	most := size
	if size == unknownSize {
		most = math.MaxInt
	}
	for err == nil && len(msg) < most && !v.in.ended() {
		if size == unknownSize {
			msg = slices.Grow(msg, step)
		}
		msg, err = v.in.appendUpTo(msg, min(most, len(msg)+step))
		v.progress.Inc()
	}
	if err == nil && size != unknownSize && (len(msg) != size || !v.in.ended()) {
		err = rpcwire.ProtocolError("a call does not have the %d bytes that were announced", size)
	}
	return msg, err
}
