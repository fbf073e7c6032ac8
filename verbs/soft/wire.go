package soft

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"strconv"

	"github.com/goxprt/xprt/verbs"
)

// This file is the TCP wire format, as the package comment specifies it. It does no I/O.

const (
	wireMagic   = "XPRT/"
	wireVersion = 1
	maxGreeting = 512
	greetingEnd = "\r\n\r\n"
)

// The words of a greeting.
const (
	wordConnect = "connect"
	wordAccept  = "accept"
	wordReject  = "reject"
)

// A greeting is a handshake message. A rejection uses only the Data of its params.
type greeting struct {
	word   string
	params verbs.ConnParams
}

func (g greeting) encode() []byte {
	p := &g.params
	b := make([]byte, 0, 32+2*len(p.Data))
	b = strconv.AppendInt(append(b, wireMagic...), wireVersion, 10)
	b = append(append(append(b, ' '), g.word...), ' ')
	b = hex.AppendEncode(b, []byte{p.InitiatorDepth, p.ResponderDepth, p.Retries, p.RNRRetries})
	return append(hex.AppendEncode(b, p.Data), greetingEnd...)
}

// errIncomplete means that more bytes may still turn those read so far into a greeting.
var errIncomplete = errors.New("incomplete greeting")

// parseGreeting decodes b, which must hold a greeting and no more. Any error but errIncomplete matches
// verbs.ErrForeignPeer or verbs.ErrVersion.
func parseGreeting(b []byte) (greeting, error) {
	foreign := func() (greeting, error) {
		return greeting{}, fmt.Errorf("%w: it sent %q", verbs.ErrForeignPeer, b[:min(len(b), 48)])
	}
	rest, ok := bytes.CutPrefix(b, []byte(wireMagic))
	if !ok {
		if bytes.HasPrefix([]byte(wireMagic), b) {
			return greeting{}, errIncomplete
		}
		return foreign()
	}
	digits, rest, whole := bytes.Cut(rest, []byte(" "))
	version, err := strconv.ParseUint(string(digits), 10, 16)
	switch {
	case !whole && len(digits) == 0:
		return greeting{}, errIncomplete
	case err != nil || digits[0] == '0':
		return foreign()
	case !whole:
		return greeting{}, errIncomplete
	case version != wireVersion:
		return greeting{}, fmt.Errorf("%w: the peer's software device speaks version %d and this one %d; upgrade the older",
			verbs.ErrVersion, version, wireVersion)
	}

	end := bytes.IndexAny(rest, greetingEnd)
	switch {
	case end >= 0 && string(rest[end:]) == greetingEnd:
	case len(b) < maxGreeting && (end < 0 || bytes.HasPrefix([]byte(greetingEnd), rest[end:])):
		return greeting{}, errIncomplete
	default:
		return foreign()
	}
	word, text, _ := bytes.Cut(rest[:end], []byte(" "))
	var g greeting
	var maxData int
	switch string(word) {
	case wordConnect:
		g.word, maxData = wordConnect, verbs.MaxConnectData
	case wordAccept:
		g.word, maxData = wordAccept, verbs.MaxAcceptData
	case wordReject:
		g.word, maxData = wordReject, verbs.MaxRejectData
	default:
		return foreign()
	}
	body, err := hex.AppendDecode(nil, text)
	if err != nil || len(body) < 4 || len(body)-4 > maxData || max(body[2], body[3]) > rnrForever {
		return foreign()
	}
	g.params = verbs.ConnParams{
		InitiatorDepth: body[0], ResponderDepth: body[1], Retries: body[2], RNRRetries: body[3], Data: body[4:],
	}
	return g, nil
}

type frameKind uint8

const (
	frameSend frameKind = iota + 1
	frameWrite
	frameRead
	frameResponse
	frameTerminate
	frameClose
)

const (
	shortHeader = 8
	longHeader  = 20 // of frameWrite and frameRead

	// The header of a large payload is padded. Otherwise the kernel would often copy the payload to
	// just past its own offset in a page, where some processors (AMD Zen 3) are several times slower.
	paddedHeader = 32
	padFrom      = 512
)

// terminateCodes gives the status that each code of a frameTerminate stands for.
var terminateCodes = [...]verbs.Status{
	verbs.StatusOther,
	verbs.StatusRemoteInvalid,
	verbs.StatusRemoteAccess,
	verbs.StatusRNRExceeded,
	verbs.StatusRetryExceeded,
}

type header struct {
	addr   uint64
	length uint32
	rkey   uint32
	kind   frameKind
	code   uint8 // of a frameTerminate
}

func (h *header) hasKey() bool { return h.kind == frameWrite || h.kind == frameRead }

func (h *header) size() int {
	switch {
	case h.payload() >= padFrom:
		return paddedHeader
	case h.hasKey():
		return longHeader
	}
	return shortHeader
}

// payload returns the number of bytes that follow the header.
func (h *header) payload() int {
	if h.kind == frameRead {
		return 0
	}
	return int(h.length)
}

func (h *header) append(b []byte) []byte {
	var zeros [paddedHeader]byte
	end := len(b) + h.size()
	b = binary.BigEndian.AppendUint32(append(b, byte(h.kind), h.code, 0, 0), h.length)
	if h.hasKey() {
		b = binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint32(b, h.rkey), h.addr)
	}
	return append(b, zeros[:end-len(b)]...)
}

// parse decodes the header at the start of b and returns its size. It returns 0 if b is too short, and
// -1 if the header is malformed.
func (h *header) parse(b []byte) int {
	if len(b) < shortHeader {
		return 0
	}
	*h = header{kind: frameKind(b[0]), code: b[1], length: binary.BigEndian.Uint32(b[4:])}
	ok := b[2]|b[3] == 0 && h.length <= maxMessage
	switch h.kind {
	case frameSend, frameWrite:
		ok = ok && h.code == 0
	case frameRead, frameResponse:
		ok = ok && h.code == 0 && h.length > 0
	case frameTerminate:
		ok = ok && int(h.code) < len(terminateCodes) && h.length == 0
	case frameClose:
		ok = ok && h.code == 0 && h.length == 0
	default:
		ok = false
	}
	size := h.size()
	switch {
	case !ok:
		return -1
	case len(b) < size:
		return 0
	case h.hasKey():
		h.rkey, h.addr = binary.BigEndian.Uint32(b[8:]), binary.BigEndian.Uint64(b[12:])
	}
	return size
}
