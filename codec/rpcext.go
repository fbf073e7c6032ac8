package codec

// This file is what two xprt peers add to RPC-over-RDMA. None of it is sent to another peer.

// The extension's procedures.
const (
	procTimed       RDMAProc = 0x78700001 + iota // RDMAHeader.Timeout, and then the call's procedure
	ProcAbandon                                  // stands for a call that its caller has given up
	ProcOutcome                                  // answers a call with a Fault; text may follow
	ProcControl                                  // Notices follow; without any it is a keepalive
	ProcAck                                      // answers a ProcControl
	ProcBackControl                              // ProcControl for callbacks
	ProcBackAck                                  // answers a ProcBackControl
	ProcPart                                     // a word says how much is still to come, and part of a callback's long message follows
	ProcMore                                     // asks for the next ProcPart
)

// TimeoutSize is what a deadline adds to an [RDMAHeader].
const TimeoutSize = 12

// Extended reports whether h uses the extension.
func (h *RDMAHeader) Extended() bool { return h.Timeout != 0 || h.Proc >= procTimed }

// IsControl reports whether a message is a ProcControl or a ProcAck.
func IsControl(msg []byte) bool {
	if len(msg) < fixedSize {
		return false
	}
	proc := RDMAProc(be.Uint32(msg[fixedSize-4:]))
	return proc == ProcControl || proc == ProcAck
}

// IsBackward reports whether a message on a link with callbacks belongs to those. As in RFC 8167, the
// direction of its RPC message tells.
func IsBackward(msg []byte, fromServer bool) bool {
	if len(msg) < fixedSize {
		return false
	}
	switch RDMAProc(be.Uint32(msg[fixedSize-4:])) {
	case ProcBackControl, ProcBackAck, ProcPart, ProcMore:
		return true
	case procTimed, ProcAbandon:
		return fromServer
	case ProcOutcome:
		return !fromServer
	case ProcMsg:
		chunkless := len(msg) >= RDMAHeaderSize+8 && be.Uint32(msg[16:])|be.Uint32(msg[20:])|be.Uint32(msg[24:]) == 0
		return chunkless && IsCall(msg[RDMAHeaderSize:]) == fromServer
	}
	return false
}

// The faults of a ProcOutcome. All but FaultRoom are final.
const (
	FaultRoom      Fault = 16 + iota // Detail has the sizes of the Reply and Write chunks needed
	FaultCancelled                   // the caller gave up
	FaultDeadline                    // the caller's deadline passed
	FaultLost                        // the call ran, and its reply is no longer kept
	FaultTooLarge                    // the call or its reply is over the server's limit
	FaultMemory                      // the server cannot pin the memory for it
)

// A NoticeKind says what a [Notice] tells.
type NoticeKind uint32

// Kinds of notice. One that is not known is skipped.
const (
	NoticeCancel   NoticeKind = 1 + iota // client: the call was cancelled
	NoticeDeadline                       // client: the call's deadline passed
	NoticeRelease                        // client: it has the call's reply
	NoticeBye                            // client: it will not come back
	NoticeClosing                        // server: start no more calls, and say goodbye
	NoticeRunning                        // server, with RPCExtended: the call runs or waits for memory, so it has no reply yet

	// On a link with shared receives.
	NoticeStarved // client: it has something to send, and no receive to send it to
	NoticeRecall  // server: it wants the spare receives back
	NoticeReturn  // client: it gives back as many receives as XID says

	// NoticeRetire is a caller's: it has left the link whose generation ends in the 32
	// bits of XID. The acknowledgement says that nothing more is taken from that link.
	NoticeRetire

	// These start a [KeyNotice].
	NoticeAskKey    // client: it wants a key to an export
	NoticeKey       // server: the key, or why there is none
	NoticeRecallKey // server: it wants the key back
	NoticeReturnKey // client: it has done with the key
	NoticeFence     // client: no key of the link that the ticket names is to work any more
	NoticeFenced    // server: none does
)

// NoticeSize is the size of an encoded [Notice].
const NoticeSize = 8

// A Notice is one item of a ProcControl.
type Notice struct {
	Kind NoticeKind
	XID  uint32
}

// Append appends the encoded notice to b.
func (n Notice) Append(b []byte) []byte { return appendWords(b, uint32(n.Kind), n.XID) }

// ParseNotice splits a notice off the front of b.
func ParseNotice(b []byte) (n Notice, rest []byte, err error) {
	r := xdrReader{b: b}
	if n = (Notice{Kind: NoticeKind(r.word()), XID: r.word()}); r.short {
		return Notice{}, nil, malformed("a notice of %d bytes is cut short", len(b))
	}
	return n, r.b, nil
}

// An XID between xprt peers is a slot and that slot's sequence number.
const (
	seqBits = 20
	seqMask = 1<<seqBits - 1
	// MaxSlots is how many slots an XID can name.
	MaxSlots = 1 << (32 - seqBits)
)

// SlotXID returns the XID that stands for a slot's state before its first call.
func SlotXID(slot int) uint32 { return uint32(slot) << seqBits }

// XIDSlot returns the slot that xid names.
func XIDSlot(xid uint32) int { return int(xid >> seqBits) }

// NextXID returns the XID of the call that follows xid on its slot.
func NextXID(xid uint32) uint32 { return xid&^seqMask | (xid+1)&seqMask }

// RPCFeatures are additions to RPC between xprt peers. Unknown ones are ignored.
type RPCFeatures uint32

// Features of RPC.
const (
	// RPCExtended is used if both sides have it. docs/rpc-wire.md says what it brings.
	RPCExtended RPCFeatures = 1 << iota
	// RPCAdmission is a server's: it may refuse a client, which learns that from a call of ProcAdmission.
	RPCAdmission
	// RPCCallbacks is a client's: it serves calls from a server that has RPCExtended.
	RPCCallbacks
	// RPCExports is a server's: it takes the notices and the calls that reach an export.
	RPCExports
	// RPCAccess is a client's: it can reach an export.
	RPCAccess
	// RPCPlacing is a server's: a call with bulk data is to have VerifierSized.
	RPCPlacing
)

// Has reports whether f includes feature.
func (f RPCFeatures) Has(feature RPCFeatures) bool { return f&feature != 0 }

// RPCState is the state in an RPC server's [Confirm], and in a client's [Commit] unless that is empty.
type RPCState struct {
	Slots      uint32 // calls that the other side may have unanswered
	MaxPayload uint32 // the largest arguments and results
	Closing    bool   // as NoticeClosing
	Features   RPCFeatures
}

// Append appends the encoded state to b.
func (s RPCState) Append(b []byte) []byte {
	b = appendWords(b, s.Slots, s.MaxPayload, uint32(flag(s.Closing)))
	if s.Features != 0 {
		b = appendWords(b, uint32(s.Features))
	}
	return b
}

// ParseRPCState decodes a state, which may be followed by fields of a later release.
func ParseRPCState(b []byte) (RPCState, error) {
	r := xdrReader{b: b}
	s := RPCState{Slots: r.word(), MaxPayload: r.word(), Closing: r.word()&1 != 0}
	if r.short || s.Slots == 0 || s.Slots > MaxSlots {
		return RPCState{}, malformed("an RPC state of %d bytes and %d slots is out of range", len(b), s.Slots)
	}
	s.Features = RPCFeatures(r.word())
	return s, nil
}
