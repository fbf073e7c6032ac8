package rpcrdma

import (
	"encoding/binary"

	"github.com/goxprt/xprt/codec"
)

// Most messages are an RDMA_MSG without chunks or a deadline. Its header is the XID, the version,
// the credits and four words of zeros, which these functions handle without the general codec.

// parseHeader is [codec.RDMAHeader.Parse].
func parseHeader(h *codec.RDMAHeader, msg []byte) (body []byte, err error) {
	be := binary.BigEndian
	if len(msg) < codec.RDMAHeaderSize || be.Uint32(msg[4:]) != codec.RDMAVersion || be.Uint64(msg[12:])|be.Uint64(msg[20:]) != 0 {
		return h.Parse(msg)
	}
	h.Reset()
	h.XID, h.Version, h.Credits = be.Uint32(msg), codec.RDMAVersion, be.Uint32(msg[8:])
	return msg[codec.RDMAHeaderSize:], nil
}

// putHeader encodes h at the start of buf, which has room, and returns that part.
func putHeader(buf []byte, h *codec.RDMAHeader) []byte {
	if h.Proc != codec.ProcMsg || h.Timeout != 0 || len(h.Reads) > 0 || len(h.Writes) > 0 || h.HasReply {
		return h.Append(buf[:0])
	}
	buf = buf[:codec.RDMAHeaderSize]
	binary.BigEndian.PutUint32(buf, h.XID)
	binary.BigEndian.PutUint32(buf[4:], h.Version)
	binary.BigEndian.PutUint32(buf[8:], h.Credits)
	clear(buf[12:])
	return buf
}
