package rpc

import (
	"fmt"
	"slices"

	"github.com/goxprt/xprt/codec"
)

// A Proc names a remote procedure. RFC 5531 leaves programs 0x20000000 to 0x3fffffff to local use,
// and by convention procedure 0 does nothing.
type Proc struct {
	Program, Version, Procedure uint32
}

// String returns the three numbers, as in "100003.3.1".
func (p Proc) String() string { return fmt.Sprintf("%d.%d.%d", p.Program, p.Version, p.Procedure) }

// AuthSys is an AUTH_SYS credential. It is the caller's own word: nothing proves it.
type AuthSys struct {
	Machine  string // at most 255 bytes
	UID, GID uint32
	Groups   []uint32 // at most 16
}

func (a *AuthSys) check() error {
	if len(a.Machine) > codec.MaxMachineName || len(a.Groups) > codec.MaxGroups {
		return fmt.Errorf("a machine name of %d bytes and %d groups do not fit AUTH_SYS; use at most %d and %d",
			len(a.Machine), len(a.Groups), codec.MaxMachineName, codec.MaxGroups)
	}
	return nil
}

func (a *AuthSys) clone() *AuthSys {
	c := *a
	c.Groups = slices.Clone(a.Groups)
	return &c
}

// Opaque splits a variable-length XDR opaque off the front of b, without copying it. That is how a
// handler gets at a [Call]'s Data. The error matches [ErrGarbageArgs].
func Opaque(b []byte) (data, rest []byte, err error) {
	if data, rest, err = codec.ParseOpaque(b); err != nil {
		err = fmt.Errorf("%w: %w", ErrGarbageArgs, err)
	}
	return data, rest, err
}
