package codec

// This file is what precedes a call's arguments between xprt peers: its credential and its metadata.

const (
	// MaxMetadata limits the keys and values of a call, together.
	MaxMetadata = 8 << 10
	// MaxPrefix is more than a credential and metadata take, with their lengths.
	MaxPrefix = 4 + maxAuthBody + 4*MaxMetadata
)

// AppendPrefix appends what precedes a call's arguments: the body of an AUTH_SYS credential, and metadata. That is
// nothing if both are empty.
func AppendPrefix(b, credential []byte, metadata map[string]string) []byte {
	if len(credential) == 0 && len(metadata) == 0 {
		return b
	}
	return appendMetadata(AppendOpaque(b, credential), metadata)
}

// ParsePrefix is the reverse of [AppendPrefix]. The metadata is a copy.
func ParsePrefix(b []byte) (credential []byte, metadata map[string]string, err error) {
	if len(b) == 0 {
		return nil, nil, nil
	}
	if credential, b, err = ParseOpaque(b); err == nil {
		metadata, err = parseMetadata(b)
	}
	return credential, metadata, err
}

// appendMetadata appends metadata, which is within MaxMetadata, and pads it to a multiple of 4.
func appendMetadata(b []byte, metadata map[string]string) []byte {
	start := len(b)
	b = be.AppendUint16(b, uint16(len(metadata)))
	for key, value := range metadata {
		b = be.AppendUint16(be.AppendUint16(b, uint16(len(key))), uint16(len(value)))
		b = append(append(b, key...), value...)
	}
	pad := Pad(len(b) - start + 1)
	return append(append(b, byte(pad)), "\x00\x00\x00"[:pad]...)
}

// parseMetadata returns a copy of the metadata, or nil if there is none.
func parseMetadata(b []byte) (metadata map[string]string, err error) {
	if len(b) < 2 {
		return nil, errMetadata
	}
	entries, size := int(be.Uint16(b)), 0
	b = b[2:]
	for i := range entries {
		if len(b) < 4 {
			return nil, errMetadata
		}
		key, value := int(be.Uint16(b)), int(be.Uint16(b[2:]))
		size += key + value
		if size > MaxMetadata || len(b) < 4+key+value {
			return nil, errMetadata
		}
		if metadata == nil {
			metadata = make(map[string]string)
		}
		entry := string(b[4 : 4+key+value])
		metadata[entry[:key]] = entry[key:]
		if len(metadata) <= i {
			return nil, errMetadata
		}
		b = b[4+key+value:]
	}
	if len(b) == 0 || b[0] > 3 || len(b) <= int(b[0]) {
		return nil, errMetadata
	}
	return metadata, nil
}

var errMetadata = malformed("metadata is cut short, repeats a key or is over %d bytes", MaxMetadata)
