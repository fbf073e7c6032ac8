package codec

// This file is the record marking of RFC 5531.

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
