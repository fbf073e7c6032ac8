package codec

// This file is RPC-over-RDMA version 1, RFC 8166, and its private data, RFC 8797.

// RDMAVersion is the version of RPC-over-RDMA.
const RDMAVersion = 1

// Sizes and limits of an [RDMAHeader].
const (
	// RDMAHeaderSize is the size of a header without chunks.
	RDMAHeaderSize = 28
	// maxSegments limits the segments of one header, and maxWriteChunks its Write list.
	maxSegments    = 256
	maxWriteChunks = 8

	fixedSize   = 16
	segmentSize = 16
)

// An RDMAProc says what kind of message an [RDMAHeader] starts.
type RDMAProc uint32

// The RFC's procedures.
const (
	ProcMsg   RDMAProc = 0 // the RPC message follows
	ProcNoMsg RDMAProc = 1 // it is in a chunk
	procDone  RDMAProc = 3
	ProcError RDMAProc = 4
)

// A Fault is the code of a ProcError.
type Fault uint32

// The faults of a ProcError.
const (
	FaultVersion Fault = 1 // Detail has the lowest and the highest version
	FaultChunk   Fault = 2
)

// A Segment names a range of the requester's memory.
type Segment struct {
	Handle uint32
	Length uint32
	Offset uint64
}

// A ReadSegment is part of the Read chunk that belongs at Position in the RPC message.
type ReadSegment struct {
	Position uint32
	Segment
}

// A Chunk is segments that are filled in order.
type Chunk []Segment

// Size returns the sum of the segments' lengths.
func (c Chunk) Size() (n int64) {
	for _, s := range c {
		n += int64(s.Length)
	}
	return n
}

// An RDMAHeader starts every message of RFC 8166.
type RDMAHeader struct {
	XID     uint32
	Version uint32
	Credits uint32
	Proc    RDMAProc

	// Of ProcMsg and ProcNoMsg.
	Reads    []ReadSegment
	Writes   []Chunk
	Reply    Chunk
	HasReply bool // there is a Reply chunk, even if it has no segment

	// Of ProcError.
	Fault  Fault
	Detail [2]uint32
}

// Reset clears h, and keeps the capacity of its lists.
func (h *RDMAHeader) Reset() {
	*h = RDMAHeader{Reads: h.Reads[:0], Writes: h.Writes[:0], Reply: h.Reply[:0]}
}

// Size returns the length of the encoding of a ProcMsg or ProcNoMsg header.
func (h *RDMAHeader) Size() int {
	n := RDMAHeaderSize + len(h.Reads)*(8+segmentSize)
	for _, c := range h.Writes {
		n += 8 + len(c)*segmentSize
	}
	if h.HasReply {
		n += 4 + len(h.Reply)*segmentSize
	}
	return n
}

// Append appends the encoded header to b.
func (h *RDMAHeader) Append(b []byte) []byte {
	if h.Proc == ProcMsg && len(h.Reads) == 0 && len(h.Writes) == 0 && !h.HasReply { // most messages
		var plain [RDMAHeaderSize]byte
		be.PutUint32(plain[:], h.XID)
		be.PutUint32(plain[4:], h.Version)
		be.PutUint32(plain[8:], h.Credits)
		return append(b, plain[:]...)
	}
	b = appendWords(b, h.XID, h.Version, h.Credits, uint32(h.Proc))
	switch h.Proc {
	case ProcMsg, ProcNoMsg:
		return h.appendLists(b)
	case ProcError:
		if b = be.AppendUint32(b, uint32(h.Fault)); h.Fault == FaultVersion {
			b = appendWords(b, h.Detail[:]...)
		}
	}
	return b
}

func (h *RDMAHeader) appendLists(b []byte) []byte {
	for _, s := range h.Reads {
		b = s.append(appendWords(b, 1, s.Position))
	}
	b = be.AppendUint32(b, 0)
	for _, c := range h.Writes {
		b = c.append(b)
	}
	if b = be.AppendUint32(b, 0); h.HasReply {
		return h.Reply.append(b)
	}
	return be.AppendUint32(b, 0)
}

func (s Segment) append(b []byte) []byte {
	return be.AppendUint64(appendWords(b, s.Handle, s.Length), s.Offset)
}

func (c Chunk) append(b []byte) []byte {
	b = appendWords(b, 1, uint32(len(c)))
	for _, s := range c {
		b = s.append(b)
	}
	return b
}

// Parse decodes a header and returns what follows it. It reuses the capacity of h's lists, and
// grows them only for segments that msg really holds. After an error XID and Version are still
// set, unless msg is too short for that: then Answerable is false.
func (h *RDMAHeader) Parse(msg []byte) (body []byte, err error) {
	h.Reset()
	// Most messages are an RDMA_MSG without chunks, whose header ends in four words of zeros.
	if len(msg) >= RDMAHeaderSize && be.Uint32(msg[4:]) == RDMAVersion && be.Uint64(msg[12:])|be.Uint64(msg[20:]) == 0 {
		h.XID, h.Version, h.Credits = be.Uint32(msg), RDMAVersion, be.Uint32(msg[8:])
		return msg[RDMAHeaderSize:], nil
	}
	r := xdrReader{b: msg}
	h.XID, h.Version, h.Credits, h.Proc = r.word(), r.word(), r.word(), RDMAProc(r.word())
	// An error repeats the version of the message that it answers.
	if !r.short && h.Version != RDMAVersion && h.Proc != ProcError {
		return nil, malformed("RPC-over-RDMA version %d is not %d", h.Version, RDMAVersion)
	}
	switch h.Proc {
	case ProcMsg, ProcNoMsg:
		err = h.parseLists(&r)
	case ProcError:
		if h.Fault = Fault(r.word()); h.Fault == FaultVersion {
			h.Detail = [2]uint32{r.word(), r.word()}
		}
	default:
		err = malformed("unknown RPC-over-RDMA procedure %d", h.Proc)
	}
	if err == nil && r.short {
		err = malformed("an RPC-over-RDMA header is cut short at %d bytes", len(msg))
	}
	if err != nil {
		return nil, err
	}
	return r.b, nil
}

// Answerable reports whether a responder may answer msg at all. The RFC has it drop one too short
// to be a call, an error, and the retired RDMA_DONE.
func Answerable(msg []byte) bool {
	if len(msg) < RDMAHeaderSize {
		return false
	}
	proc := RDMAProc(be.Uint32(msg[fixedSize-4:]))
	return proc != ProcError && proc != procDone
}

func (h *RDMAHeader) parseLists(r *xdrReader) error {
	left := maxSegments
	for r.word() != 0 {
		s := ReadSegment{Position: r.word(), Segment: r.segment()}
		switch left--; {
		case r.short:
			return nil
		case left < 0:
			return malformed("a Read list has more than %d segments", maxSegments)
		case s.Position%4 != 0:
			return malformed("a Read chunk's position, %d, is not a multiple of 4", s.Position)
		}
		h.Reads = append(h.Reads, s)
	}
	var err error
	for r.word() != 0 {
		n := len(h.Writes)
		if n == maxWriteChunks {
			return malformed("a Write list has more than %d chunks", maxWriteChunks)
		}
		var c Chunk
		if n < cap(h.Writes) {
			c = h.Writes[:n+1][n]
		}
		if c, err = r.chunk(c[:0], &left); err != nil {
			return err
		}
		h.Writes = append(h.Writes, c)
	}
	if h.HasReply = r.word() != 0; h.HasReply {
		h.Reply, err = r.chunk(h.Reply, &left)
	}
	return err
}

func (r *xdrReader) segment() Segment {
	return Segment{Handle: r.word(), Length: r.word(), Offset: r.hyper()}
}

func (r *xdrReader) chunk(c Chunk, left *int) (Chunk, error) {
	n := r.word()
	if n > uint32(min(*left, len(r.b)/segmentSize)) {
		return c, malformed("a chunk of %d segments is cut short, or the header has more than %d", n, maxSegments)
	}
	*left -= int(n)
	for range n {
		c = append(c, r.segment())
	}
	return c, nil
}

// Limits on the sizes in [InlineSizes], which are multiples of MinInline.
const (
	MinInline = 1 << 10
	MaxInline = 256 << 10
)

const inlineMagic = 0xf6ab0e18

// InlineSizes is the private data of RFC 8797: the largest messages that one side sends and
// receives. Remote invalidation is never offered.
type InlineSizes struct{ Send, Recv int }

// Encode returns the private data.
func (s InlineSizes) Encode() (b [8]byte) {
	be.PutUint32(b[:], inlineMagic)
	b[4], b[6], b[7] = 1, byte(s.Send/MinInline-1), byte(s.Recv/MinInline-1)
	return b
}

// ParseInlineSizes looks for the block at any offset of private data. Without one, both sizes are
// MinInline.
func ParseInlineSizes(b []byte) InlineSizes {
	for ; len(b) >= 8; b = b[1:] {
		if be.Uint32(b) == inlineMagic && b[4] == 1 {
			return InlineSizes{Send: (int(b[6]) + 1) * MinInline, Recv: (int(b[7]) + 1) * MinInline}
		}
	}
	return InlineSizes{Send: MinInline, Recv: MinInline}
}
