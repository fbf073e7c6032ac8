package epoch

// A Kind says which queue a work request is on, and whether it is the sentinel. A failed
// completion has no valid opcode, so the id must say.
type Kind uint8

// Kinds of work request.
const (
	Recv Kind = iota + 1
	RecvSentinel
	Send
	SendSentinel
	SharedRecv // belongs to an SRQ, not to a link, and so has no epoch
)

// IndexMask covers the index in an id, which says which of its queue's work requests it is.
const IndexMask = 1<<24 - 1

// ID builds a work request id. It keeps the low 24 bits of index.
func ID(kind Kind, epoch uint32, index uint64) uint64 {
	return uint64(epoch)<<32 | uint64(kind)<<24 | index&IndexMask
}

// Split takes an id apart.
func Split(id uint64) (kind Kind, epoch uint32, index uint64) {
	return Kind(id >> 24), uint32(id >> 32), id & IndexMask
}
