package codec

// This file is ONC RPC, RFC 5531: the headers of calls and replies, and credentials.

// RPCVersion is the version of ONC RPC.
const RPCVersion = 2

// Credential flavors.
const (
	AuthNone = 0
	AuthSys  = 1
)

// Limits and sizes of RFC 5531.
const (
	maxAuthBody    = 400
	MaxMachineName = 255
	MaxGroups      = 16

	// MaxCallHeader and MaxReplyHeader are the most that precedes arguments and results.
	MaxCallHeader  = 40 + 2*maxAuthBody
	MaxReplyHeader = ReplyHeaderSize + maxAuthBody
	// ReplyHeaderSize is the size of a successful reply's header with no verifier.
	ReplyHeaderSize = 24
)

const (
	msgCall  = 0
	msgReply = 1

	replyAccepted = 0
	replyDenied   = 1

	deniedVersion = 0
	deniedAuth    = 1
)

// Pad returns how many zeros follow n bytes in XDR.
func Pad(n int) int { return -n & 3 }

// An xdrReader takes XDR items off a message. Once it has run short it returns zeros.
type xdrReader struct {
	b     []byte
	short bool
}

func (r *xdrReader) word() uint32 {
	if len(r.b) < 4 {
		r.b, r.short = nil, true
		return 0
	}
	v := be.Uint32(r.b)
	r.b = r.b[4:]
	return v
}

func (r *xdrReader) hyper() uint64 { return uint64(r.word())<<32 | uint64(r.word()) }

func (r *xdrReader) opaque(limit uint32) []byte {
	n := r.word()
	if r.short || n > limit || (uint64(n)+3)&^3 > uint64(len(r.b)) {
		r.b, r.short = nil, true
		return nil
	}
	data := r.b[:n:n]
	r.b = r.b[int(n)+Pad(int(n)):]
	return data
}

func appendWords(b []byte, words ...uint32) []byte {
	for _, w := range words {
		b = be.AppendUint32(b, w)
	}
	return b
}

// AppendOpaque appends data as a variable-length XDR opaque: its length, itself and its padding.
func AppendOpaque(b, data []byte) []byte {
	b = append(be.AppendUint32(b, uint32(len(data))), data...)
	return append(b, "\x00\x00\x00"[:Pad(len(data))]...)
}

// ParseOpaque splits a variable-length XDR opaque off the front of b.
func ParseOpaque(b []byte) (data, rest []byte, err error) {
	r := xdrReader{b: b}
	if data = r.opaque(1<<32 - 1); r.short {
		return nil, nil, malformed("an opaque does not fit in the %d bytes that are left", len(b))
	}
	return data, r.b, nil
}

// A CallHeader precedes a call's arguments. Its verifier has no body when sent, and the body is skipped.
type CallHeader struct {
	XID                         uint32
	RPCVersion                  uint32
	Program, Version, Procedure uint32
	Flavor                      uint32
	Credential                  []byte
	Verifier                    uint32 // its flavor
}

// Append appends the encoded header to b.
func (h *CallHeader) Append(b []byte) []byte {
	b = appendWords(b, h.XID, msgCall, h.RPCVersion, h.Program, h.Version, h.Procedure, h.Flavor)
	return appendWords(AppendOpaque(b, h.Credential), h.Verifier, 0)
}

// Parse decodes a call and returns its arguments. Of a call in another version of RPC it decodes
// only XID and RPCVersion.
func (h *CallHeader) Parse(msg []byte) (args []byte, err error) {
	r := xdrReader{b: msg}
	*h = CallHeader{XID: r.word()}
	kind := r.word()
	if h.RPCVersion = r.word(); h.RPCVersion == RPCVersion {
		h.Program, h.Version, h.Procedure = r.word(), r.word(), r.word()
		h.Flavor, h.Credential = r.word(), r.opaque(maxAuthBody)
		h.Verifier = r.word()
		r.opaque(maxAuthBody)
	}
	if r.short || kind != msgCall {
		return nil, malformed("%d bytes are not an RPC call", len(msg))
	}
	return r.b, nil
}

// IsCall reports whether an RPC message goes from a caller to a service.
func IsCall(msg []byte) bool { return len(msg) >= 8 && be.Uint32(msg[4:]) == msgCall }

// A ReplyStatus says how a call went. The first six are the RFC's accept_stat, and the others are
// its two reasons to deny a call.
type ReplyStatus uint32

// Reply statuses.
const (
	Success ReplyStatus = iota
	ProgramUnavailable
	ProgramMismatch // with Low and High
	ProcedureUnavailable
	GarbageArgs
	SystemError
	RPCMismatch // with Low and High
	AuthFailed  // with Why
)

// A ReplyHeader precedes a reply's results. Its verifier is AUTH_NONE when sent, and is skipped.
type ReplyHeader struct {
	XID       uint32
	Status    ReplyStatus
	Low, High uint32 // the versions that the server has
	Why       uint32 // an auth_stat
}

// Append appends the encoded header to b.
func (h *ReplyHeader) Append(b []byte) []byte {
	switch h.Status {
	case RPCMismatch:
		return appendWords(b, h.XID, msgReply, replyDenied, deniedVersion, h.Low, h.High)
	case AuthFailed:
		return appendWords(b, h.XID, msgReply, replyDenied, deniedAuth, h.Why)
	case ProgramMismatch:
		return appendWords(b, h.XID, msgReply, replyAccepted, AuthNone, 0, uint32(h.Status), h.Low, h.High)
	default:
		return appendWords(b, h.XID, msgReply, replyAccepted, AuthNone, 0, uint32(h.Status))
	}
}

// Parse decodes a reply and returns what follows the header.
func (h *ReplyHeader) Parse(msg []byte) (results []byte, err error) {
	r := xdrReader{b: msg}
	*h = ReplyHeader{XID: r.word()}
	known := r.word() == msgReply
	switch r.word() {
	case replyAccepted:
		r.word()
		r.opaque(maxAuthBody)
		h.Status = ReplyStatus(r.word())
		known = known && h.Status <= SystemError
	case replyDenied:
		switch r.word() {
		case deniedVersion:
			h.Status = RPCMismatch
		case deniedAuth:
			h.Status, h.Why = AuthFailed, r.word()
		default:
			known = false
		}
	default:
		known = false
	}
	if h.Status == ProgramMismatch || h.Status == RPCMismatch {
		h.Low, h.High = r.word(), r.word()
	}
	if r.short || !known {
		return nil, malformed("%d bytes are not an RPC reply", len(msg))
	}
	return r.b, nil
}

// A SysCredential is the body of an AUTH_SYS credential. Its stamp is 0 when sent, and is skipped.
type SysCredential struct {
	Machine  []byte
	UID, GID uint32
	Groups   []uint32
}

// Append appends the encoded credential to b.
func (c *SysCredential) Append(b []byte) []byte {
	b = AppendOpaque(appendWords(b, 0), c.Machine)
	return appendWords(appendWords(b, c.UID, c.GID, uint32(len(c.Groups))), c.Groups...)
}

// Parse decodes a credential. It reuses the capacity of Groups.
func (c *SysCredential) Parse(body []byte) error {
	r := xdrReader{b: body}
	r.word()
	c.Machine, c.UID, c.GID, c.Groups = r.opaque(MaxMachineName), r.word(), r.word(), c.Groups[:0]
	n := r.word()
	if r.short || n > MaxGroups || len(r.b) < 4*int(n) {
		return malformed("%d bytes are not an AUTH_SYS credential", len(body))
	}
	for range n {
		c.Groups = append(c.Groups, r.word())
	}
	return nil
}
