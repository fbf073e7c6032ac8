package codec

// This file is the notices about keys, which are the payload of a Conn's frames with FrameNotices.

// KeyMessageSize is the size of an encoded [KeyMessage].
const KeyMessageSize = 48

// A KeyAction says what a [KeyMessage] is for.
type KeyAction uint8

// Actions. The holder of a key sends the first and the last two, and its issuer the others.
const (
	KeyAsk      KeyAction = 1 + iota // asks for a key to the segment
	KeyGive                          // carries the key; it may come unasked
	KeyDeny                          // Status says why there is none
	KeyRecall                        // the key is wanted back; this may cross KeyReturn
	KeyReturn                        // no work request uses the key any more
	KeyProgress                      // one more Read of an offer's segment has completed
)

// A KeyName is what one key opens: a segment of an export, or of a payload that is on offer.
type KeyName struct {
	Handle  Handle
	Segment uint32
}

// A KeyMessage is about one key on one link.
type KeyMessage struct {
	Action KeyAction
	Status ExportStatus // in KeyDeny; or ExportNoKey in KeyReturn, from a peer that uses none on this link
	Used   bool         // in KeyReturn: all of the segment has been read
	ID     uint32       // the issuer's name for the key
	KeyName
	RKey uint32
	Addr uint64
}

// Append appends the encoded message to b.
func (m *KeyMessage) Append(b []byte) []byte {
	b = appendWords(append(b, byte(m.Action), byte(m.Status), flag(m.Used), 0), m.ID)
	return be.AppendUint64(appendWords(m.Handle.Append(b), m.Segment, m.RKey), m.Addr)
}

// ParseKeyMessage splits a message off the front of b.
func ParseKeyMessage(b []byte) (m KeyMessage, rest []byte, err error) {
	if len(b) < KeyMessageSize || b[0] < byte(KeyAsk) || b[0] > byte(KeyProgress) {
		return m, nil, malformed("a message of %d bytes about a key is cut short or unknown", len(b))
	}
	r := xdrReader{b: b[4:]}
	m = KeyMessage{Action: KeyAction(b[0]), Status: ExportStatus(b[1]), Used: b[2] != 0, ID: r.word()}
	m.Handle, m.Segment, m.RKey, m.Addr = r.handle(), r.word(), r.word(), r.hyper()
	return m, r.b, nil
}
