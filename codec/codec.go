// Package codec encodes and decodes every byte that xprt puts in a message or in connection private
// data. Its functions do no I/O and allocate nothing on the data path. Decoded slices alias the
// input, so they are valid only until its buffer is reposted. All integers are big-endian.
//
// The formats are specified in docs/protocol.md and docs/rpc-wire.md.
package codec

import (
	"encoding/binary"
	"errors"
	"fmt"
)

// ErrMalformed is matched by every error that bad input causes.
var ErrMalformed = errors.New("malformed message")

var be = binary.BigEndian

func malformed(format string, args ...any) error {
	return fmt.Errorf("%w: "+format, append([]any{ErrMalformed}, args...)...)
}
