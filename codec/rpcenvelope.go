package codec

// This file is xprt's own program, and the envelope of a call's metadata.

// The extension's own program, which no handler sees.
const (
	ExtensionProgram = 0x3f787072
	ExtensionVersion = 1
	// ProcGreeting opens a stream. It takes and returns a Greeting.
	ProcGreeting = 0
	// ProcAdmission takes and returns nothing, once the server has admitted the client.
	ProcAdmission = 1
	// ProcReadExport takes Extents. It returns an ExportResult, and if that is good their bytes as bulk data.
	ProcReadExport = 2
	// ProcWriteExport takes Extents and their bytes as bulk data, and returns an ExportResult.
	ProcWriteExport = 3
)

// IsExtensionCall reports whether msg starts a call of the given procedure of ExtensionProgram.
func IsExtensionCall(msg []byte, procedure uint32) bool {
	return len(msg) >= 24 && be.Uint32(msg[12:]) == ExtensionProgram && IsCall(msg) &&
		be.Uint32(msg[16:]) == ExtensionVersion && be.Uint32(msg[20:]) == procedure
}

const (
	// MaxMetadata limits the keys and values of a call, together.
	MaxMetadata = 8 << 10
	// MaxEnvelope is more than any envelope takes.
	MaxEnvelope = 4 * MaxMetadata
)

// AppendEnvelope appends metadata, which is within MaxMetadata, and the padding that makes it and
// arguments of the given size a multiple of 4.
func AppendEnvelope(b []byte, metadata map[string]string, args int) []byte {
	start := len(b)
	b = be.AppendUint16(b, uint16(len(metadata)))
	for key, value := range metadata {
		b = be.AppendUint16(be.AppendUint16(b, uint16(len(key))), uint16(len(value)))
		b = append(append(b, key...), value...)
	}
	pad := Pad(len(b) - start + 1 + args)
	return append(append(b, byte(pad)), "\x00\x00\x00"[:pad]...)
}

// ParseEnvelope splits an envelope off the front of b. The metadata is a copy, and nil if there is none.
func ParseEnvelope(b []byte) (metadata map[string]string, args []byte, err error) {
	if len(b) < 2 {
		return nil, nil, errEnvelope
	}
	entries, size := int(be.Uint16(b)), 0
	b = b[2:]
	for i := range entries {
		if len(b) < 4 {
			return nil, nil, errEnvelope
		}
		key, value := int(be.Uint16(b)), int(be.Uint16(b[2:]))
		size += key + value
		if size > MaxMetadata || len(b) < 4+key+value {
			return nil, nil, errEnvelope
		}
		if metadata == nil {
			metadata = make(map[string]string)
		}
		entry := string(b[4 : 4+key+value])
		metadata[entry[:key]] = entry[key:]
		if len(metadata) <= i {
			return nil, nil, errEnvelope
		}
		b = b[4+key+value:]
	}
	if len(b) == 0 || b[0] > 3 || len(b) <= int(b[0]) {
		return nil, nil, errEnvelope
	}
	return metadata, b[1+b[0]:], nil
}

var errEnvelope = malformed("metadata is cut short, repeats a key or is over %d bytes", MaxMetadata)
