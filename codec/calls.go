package codec

// This file is RPC between xprt peers: the greeting, and the frames that follow it on a byte stream.

// CallsVersion names the format of everything in this file.
const CallsVersion = 0x78700002

// MaxLinks is how many connections one client may have.
const MaxLinks = 16

// A Greeting is what each side states first, as the arguments and the results of ProcGreeting.
type Greeting struct {
	Credits    uint32 // calls that the peer may have unanswered on each level
	MaxPayload uint32
	Flags      GreetingFlags
	Version    uint32
	Streams    uint32 // streams that the peer may have open
	Allowance  uint32 // bytes that the peer may send without a grant
	Secret     Secret // from a server, it names the client; a client repeats it to add a connection, and else sends zero
}

// A Secret is random, and proves that a connection is of the same client as an earlier one.
type Secret [16]byte

// GreetingFlags are the options in a [Greeting].
type GreetingFlags uint32

// Flags of a greeting.
const (
	GreetingClosing GreetingFlags = 1 << iota // the server is shutting down or refuses a further connection, and hangs up next
	GreetingScreens                           // the server may refuse the client, which learns that from ProcAdmission
	GreetingServes                            // this side takes calls
)

// Append appends the encoded greeting to b.
func (g Greeting) Append(b []byte) []byte {
	b = appendWords(b, g.Credits, g.MaxPayload, uint32(g.Flags), g.Version, g.Streams, g.Allowance)
	return append(b, g.Secret[:]...)
}

// ParseGreeting decodes a greeting. Of one in another version, only Version has a meaning.
func ParseGreeting(b []byte) (Greeting, error) {
	r := xdrReader{b: b}
	g := Greeting{Credits: r.word(), MaxPayload: r.word(), Flags: GreetingFlags(r.word()), Version: r.word()}
	if !r.short && g.Version != CallsVersion {
		return g, nil
	}
	g.Streams, g.Allowance = r.word(), r.word()
	if r.short || copy(g.Secret[:], r.b) < len(g.Secret) || g.Credits == 0 || g.MaxPayload == 0 || g.Allowance > MaxCount {
		return Greeting{}, malformed("a greeting of %d bytes is cut short or out of range", len(b))
	}
	return g, nil
}

// A CallKind says what a [CallFrame] is for.
type CallKind uint8

// Kinds of frame. The first three begin a payload, and may carry its first bytes.
const (
	KindCall      CallKind = 1 + iota // Prefix, Size and Data bytes are its payload
	KindReply                         // Size and Data bytes are its payload; it ends the call
	KindMessage                       // Size bytes are its payload, a message of a stream
	KindPiece                         // carries more of the payload in progress
	KindGrant                         // Count bytes of that payload may be sent, from the offset Size on
	KindFetched                       // all of a reply that was on offer has come
	KindCancel                        // the caller has given up
	KindCloseSend                     // the caller sends no more messages
	KindConsumed                      // Count more bytes of a stream's window are free
	KindAllow                         // the allowance rises by Count
	KindRecall                        // Count bytes of the allowance are wanted back
	KindReturn                        // Count bytes of the allowance are given back
	KindGoAway                        // the server takes no new calls after KindLastCall
	KindLastCall                      // answers KindGoAway
	KindPulled                        // all of a message that was on offer has been pulled
	kindEnd
)

// CallFlags qualify a [CallFrame].
type CallFlags uint8

// Flags of a frame.
const (
	FlagCallee    CallFlags = 1 << iota // the ID is of a call that the frame's receiver made
	FlagEager                           // the whole payload comes on the allowance, without a grant
	FlagEagerArgs                       // all of the payload but its Data comes on the allowance
	FlagHasData                         // the call has Data, though perhaps of no bytes
	FlagTakesData                       // the caller wants the reply's Data apart from its results
	FlagStream                          // the call opens a stream
	FlagExpired                         // the call is cancelled because its deadline has passed
)

// Limits of frames.
const (
	MaxPiece = 64<<10 + 128 // payload bytes in one frame: 64 KiB of data, and the few words that go with it
	MaxCount = 1<<30 + 1<<20

	// MaxCallFrame is the longest encoded frame, without the bytes that it carries.
	MaxCallFrame = 48

	frameStart = 12
)

// A CallFrame is the header of Length bytes of payload, or a signal that has none.
type CallFrame struct {
	Kind   CallKind
	Flags  CallFlags
	Level  uint8 // of a call
	ID     uint32
	Length uint32

	Prefix, Size, Data          uint32
	Program, Version, Procedure uint32
	Offer                       uint32 // if not 0, names a payload whose large sections the receiver may pull
	Timeout                     uint64 // nanoseconds until the caller's deadline; 0 for none
	Status                      Status
	Count                       uint32
}

// A Status says how a call went.
type Status struct {
	Code ReplyStatus
	A, B uint32 // the lowest and highest version; or in A the reason for AuthFailed, or a service's own code
}

// Statuses that only xprt peers have. The results of any status but Success are its text.
const (
	StatusService        ReplyStatus = 16 + iota // the handler's own error
	StatusCancelled                              // the caller gave up
	StatusExpired                                // its deadline passed
	StatusNestedDeadline                         // another deadline passed in the handler
	StatusTooLarge                               // a payload is over the limit
	StatusRefused                                // the client was not admitted
	StatusWentAway                               // the server ended a stream, to shut down
)

// HeaderSize returns the encoded size of a frame of the kind.
func (k CallKind) HeaderSize() int {
	switch k {
	case KindCall:
		return MaxCallFrame
	case KindReply:
		return frameStart + 20
	case KindMessage, KindGrant:
		return frameStart + 8
	case KindPiece, KindFetched, KindCancel, KindCloseSend, KindGoAway, KindLastCall, KindPulled:
		return frameStart
	}
	return frameStart + 4
}

// Append appends the encoded frame to b.
func (f *CallFrame) Append(b []byte) []byte {
	b = appendWords(append(b, byte(f.Kind), byte(f.Flags), f.Level, byte(f.Status.Code)), f.ID, f.Length)
	switch f.Kind {
	case KindCall:
		return be.AppendUint64(appendWords(b, f.Prefix, f.Size, f.Data, f.Program, f.Version, f.Procedure, f.Offer), f.Timeout)
	case KindReply:
		return appendWords(b, f.Size, f.Data, f.Status.A, f.Status.B, f.Offer)
	case KindMessage:
		return appendWords(b, f.Size, f.Offer)
	case KindGrant:
		return appendWords(b, f.Size, f.Count)
	case KindConsumed, KindAllow, KindRecall, KindReturn:
		return appendWords(b, f.Count)
	}
	return b
}

// Parse decodes the frame that b starts with, and returns its encoded size; or 0 if b has only part of it.
func (f *CallFrame) Parse(b []byte) (n int, err error) {
	if len(b) == 0 {
		return 0, nil
	}
	kind := CallKind(b[0])
	if kind < KindCall || kind >= kindEnd {
		return 0, malformed("a frame is of the unknown kind %d", kind)
	}
	if n = kind.HeaderSize(); len(b) < n {
		return 0, nil
	}
	word := func(i int) uint32 { return be.Uint32(b[frameStart+4*i:]) }
	*f = CallFrame{Kind: kind, Flags: CallFlags(b[1]), Level: b[2], Status: Status{Code: ReplyStatus(b[3])}}
	f.ID, f.Length = be.Uint32(b[4:]), be.Uint32(b[8:])
	switch kind {
	case KindCall:
		f.Prefix, f.Size, f.Data = word(0), word(1), word(2)
		f.Program, f.Version, f.Procedure = word(3), word(4), word(5)
		f.Offer, f.Timeout = word(6), be.Uint64(b[n-8:])
	case KindReply:
		f.Size, f.Data, f.Status.A, f.Status.B, f.Offer = word(0), word(1), word(2), word(3), word(4)
	case KindGrant:
		f.Size, f.Count = word(0), word(1)
	case KindMessage:
		f.Size, f.Offer = word(0), word(1)
	case KindConsumed, KindAllow, KindRecall, KindReturn:
		f.Count = word(0)
	}
	switch {
	case f.Length > MaxPiece, f.Length > 0 && kind > KindPiece:
		return 0, malformed("a frame of kind %d carries %d bytes", kind, f.Length)
	case f.Prefix > MaxPrefix, uint64(f.Size)+uint64(f.Data) > MaxCount, f.Count > MaxCount:
		return 0, malformed("a size in a frame of kind %d is out of range", kind)
	}
	return n, nil
}
