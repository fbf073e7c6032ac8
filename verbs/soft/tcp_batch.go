package soft

import "sync"

const (
	batchFrames  = 128
	batchBuffers = 64
	batchScratch = 32 << 10
	batchBytes   = 1 << 20 // bounds the time for which a write holds its locks
	copyBelow    = 512     // smaller payloads are cheaper to copy than to give a buffer of their own
)

// A vector is the argument of one gathering write.
type vector struct {
	bufs [][]byte
	sys  sysVector // room for the system's form of it
}

type batchFrame struct {
	kind frameKind
	size int // bytes of it left to write
}

// A batch gathers frames for one write. Headers and small payloads run together in its scratch
// space; larger payloads stay where they are, pinned.
type batch struct {
	vec     vector
	frames  []batchFrame
	pins    []*grant
	scratch []byte // grows with the batches; what is in vec stays where it was
	sealed  int    // bytes of scratch that are in vec
	size    int
}

var batches = sync.Pool{New: func() any {
	return &batch{
		vec:    vector{bufs: make([][]byte, 0, batchBuffers)},
		frames: make([]batchFrame, 0, batchFrames),
		pins:   make([]*grant, 0, batchBuffers),
	}
}}

// getBatch prefers the CQ's own spare, which unlike the pool survives garbage collection.
func (c *cq) getBatch() *batch {
	if b := c.batch.Swap(nil); b != nil {
		return b
	}
	return batches.Get().(*batch)
}

func (c *cq) putBatch(b *batch) {
	clear(b.vec.bufs)
	b.vec.bufs, b.frames, b.scratch, b.sealed, b.size = b.vec.bufs[:0], b.frames[:0], b.scratch[:0], 0, 0
	if !c.batch.CompareAndSwap(nil, b) {
		batches.Put(b)
	}
}

func (b *batch) full() bool {
	return len(b.frames) == batchFrames || len(b.vec.bufs)+3 > batchBuffers ||
		len(b.scratch)+paddedHeader+copyBelow > batchScratch || b.size >= batchBytes
}

// add appends a frame but for its first skip bytes, and takes over the pin g.
func (b *batch) add(h *header, payload []byte, g *grant, skip int) {
	start, headerSize := len(b.scratch), h.size()
	size := headerSize + len(payload) - skip
	b.frames = append(b.frames, batchFrame{h.kind, size})
	if skip < headerSize {
		b.scratch = h.append(b.scratch)
		if skip > 0 {
			b.scratch = append(b.scratch[:start], b.scratch[start+skip:]...)
		}
	} else {
		payload = payload[skip-headerSize:]
	}
	if len(payload) < copyBelow {
		b.scratch = append(b.scratch, payload...)
		b.size += size
		g.unpin()
		return
	}
	b.seal()
	later := max(len(payload)-batchBytes, 0) // if any, the batch is full
	b.vec.bufs = append(b.vec.bufs, payload[:len(payload)-later])
	b.pins = append(b.pins, g)
	b.size += size - later
}

// seal returns all that was added.
func (b *batch) seal() *vector {
	if b.sealed < len(b.scratch) {
		b.vec.bufs = append(b.vec.bufs, b.scratch[b.sealed:])
		b.sealed = len(b.scratch)
	}
	return &b.vec
}

func (b *batch) unpin() {
	for i, g := range b.pins {
		g.unpin()
		b.pins[i] = nil
	}
	b.pins = b.pins[:0]
}
