package codec

// This file is RPC on a byte stream: the record marking of RFC 5531, and what two xprt peers put in records.

const (
	// MarkSize is the size of the mark that precedes each fragment of a record.
	MarkSize = 4

	lastFragment = 1 << 31
)

// AppendMark appends the mark of a record of one fragment, which is under 2 GiB.
func AppendMark(b []byte, size int) []byte { return be.AppendUint32(b, lastFragment|uint32(size)) }

// ParseMark returns the size of a fragment, and whether it ends its record.
func ParseMark(mark [MarkSize]byte) (size int, last bool) {
	word := be.Uint32(mark[:])
	return int(word &^ lastFragment), word&lastFragment != 0
}

// A RecordKind says what a [RecordHeader] starts.
type RecordKind uint32

// Kinds of record.
const (
	RecordCall     RecordKind = 1 + iota // an RPC call follows
	RecordAnnounce                       // a call of Size bytes waits for a RecordGrant
	RecordGrant                          // the announced call may be sent
	RecordBody                           // the announced call follows
	RecordReply                          // an RPC reply follows, and then Size bytes of bulk result
	RecordOutcome                        // Code is a Fault; text may follow
	RecordNotice                         // Code is a NoticeKind
)

const (
	// RecordHeaderSize is the size of an encoded [RecordHeader].
	RecordHeaderSize = 24
	// MaxUnannounced is the largest call that a RecordCall carries.
	MaxUnannounced = 16 << 10
	// CodeTakesData is the Code of a call whose bulk result should come apart from its reply.
	CodeTakesData = 1
)

// A RecordHeader starts each record between xprt peers, after the first call and its reply.
type RecordHeader struct {
	Kind    RecordKind
	XID     uint32
	Code    uint32
	Size    uint32
	Timeout uint64 // of a call: nanoseconds until the caller's deadline; 0 for none
}

// Append appends the encoded header to b.
func (h RecordHeader) Append(b []byte) []byte {
	return be.AppendUint64(appendWords(b, uint32(h.Kind), h.XID, h.Code, h.Size), h.Timeout)
}

// ParseRecordHeader splits a header off the front of b.
func ParseRecordHeader(b []byte) (h RecordHeader, rest []byte, err error) {
	r := xdrReader{b: b}
	h = RecordHeader{Kind: RecordKind(r.word()), XID: r.word(), Code: r.word(), Size: r.word(), Timeout: r.hyper()}
	if r.short || h.Kind < RecordCall || h.Kind > RecordNotice {
		return RecordHeader{}, nil, malformed("a record of %d bytes and kind %d is cut short or unknown", len(b), h.Kind)
	}
	return h, r.b, nil
}
