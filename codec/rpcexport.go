package codec

// This file is exports: ranges of a server's memory that a client reads and writes.

// Encoded sizes.
const (
	HandleSize = 24
	ExtentSize = HandleSize + 12
)

const writableBit = 1 << 63

// A Handle names an export.
type Handle struct {
	Token    uint64 // random, and the same for all of one client's exports
	Serial   uint64 // from 1
	Size     int64
	Writable bool
}

// Append appends the encoded handle to b.
func (h Handle) Append(b []byte) []byte {
	size := uint64(h.Size)
	if h.Writable {
		size |= writableBit
	}
	return be.AppendUint64(be.AppendUint64(be.AppendUint64(b, h.Token), h.Serial), size)
}

func (r *xdrReader) handle() Handle {
	token, serial, size := r.hyper(), r.hyper(), r.hyper()
	return Handle{Token: token, Serial: serial, Size: int64(size &^ writableBit), Writable: size&writableBit != 0}
}

// ParseHandle splits a handle off the front of b.
func ParseHandle(b []byte) (h Handle, rest []byte, err error) {
	r := xdrReader{b: b}
	if h = r.handle(); r.short {
		return Handle{}, nil, malformed("a handle of %d bytes is cut short", len(b))
	}
	return h, r.b, nil
}

// Allows judges an access to size bytes at off by the handle alone.
func (h Handle) Allows(off, size int64, write bool) ExportStatus {
	switch {
	case write && !h.Writable:
		return ExportReadOnly
	case off < 0 || off > h.Size || size > h.Size-off:
		return ExportOutOfRange
	}
	return ExportOK
}

// An ExportStatus says whether an export can be reached.
type ExportStatus uint32

// Statuses of an export.
const (
	ExportOK      ExportStatus = iota
	ExportUnknown              // the handle is not one of this client's
	ExportClosed
	ExportOutOfRange
	ExportReadOnly
	ExportNoKey // for now it can be reached only by calls
)

// An Extent is part of an export.
type Extent struct {
	Handle Handle
	Offset int64
	Length uint32
}

// ExtentsLength returns the bytes of all the extents.
func ExtentsLength(extents []Extent) (n int64) {
	for _, e := range extents {
		n += int64(e.Length)
	}
	return n
}

// AppendExtents appends a list of extents to b.
func AppendExtents(b []byte, extents []Extent) []byte {
	b = appendWords(b, uint32(len(extents)))
	for _, e := range extents {
		b = appendWords(be.AppendUint64(e.Handle.Append(b), uint64(e.Offset)), e.Length)
	}
	return b
}

// ParseExtents splits a list of extents off the front of b.
func ParseExtents(b []byte) (extents []Extent, rest []byte, err error) {
	r := xdrReader{b: b}
	n := r.word()
	if r.short || uint64(n) > uint64(len(r.b)/ExtentSize) {
		return nil, nil, malformed("%d extents do not fit in %d bytes", n, len(b))
	}
	extents = make([]Extent, n)
	for i := range extents {
		extents[i] = Extent{Handle: r.handle(), Offset: int64(r.hyper()), Length: r.word()}
	}
	return extents, r.b, nil
}

// An ExportResult is the answer to a list of extents.
type ExportResult struct {
	Status ExportStatus
	Index  uint32 // of the extent that is not OK
}

// Append appends the encoded result to b.
func (v ExportResult) Append(b []byte) []byte { return appendWords(b, uint32(v.Status), v.Index) }

// ParseExportResult decodes the result that b starts with.
func ParseExportResult(b []byte) (ExportResult, error) {
	r := xdrReader{b: b}
	v := ExportResult{Status: ExportStatus(r.word()), Index: r.word()}
	if r.short {
		return ExportResult{}, malformed("an export's result of %d bytes is cut short", len(b))
	}
	return v, nil
}
