//go:build linux

package nfstest

import (
	"encoding/binary"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/transport/rpc"
)

// Numbers of RFC 1813.
const (
	nfsProgram   = 100003
	mountProgram = 100005
	mountMnt     = 1

	nfsNull        = 0
	nfsGetattr     = 1
	nfsSetattr     = 2
	nfsLookup      = 3
	nfsAccess      = 4
	nfsReadlink    = 5
	nfsRead        = 6
	nfsWrite       = 7
	nfsCreate      = 8
	nfsSymlink     = 10
	nfsReaddir     = 16
	nfsReaddirplus = 17
	nfsFsinfo      = 19
	nfsPathconf    = 20

	statusOK    = 0
	statusNoEnt = 2

	typeFile = 1
	typeDir  = 2
	typeLink = 5

	fileSync = 2
	attrSize = 84
)

func nfsProc(procedure uint32) rpc.Proc {
	return rpc.Proc{Program: nfsProgram, Version: 3, Procedure: procedure}
}

// An encoder is XDR under construction.
type encoder []byte

func (e encoder) words(ws ...uint32) encoder {
	for _, w := range ws {
		e = binary.BigEndian.AppendUint32(e, w)
	}
	return e
}

func (e encoder) hyper(v uint64) encoder { return binary.BigEndian.AppendUint64(e, v) }

func (e encoder) opaque(b []byte) encoder { return codec.AppendOpaque(e, b) }

// A decoder is XDR that has yet to be read. It panics if that runs short, which fails the test or
// the call.
type decoder []byte

func (d *decoder) take(n int) []byte {
	b := (*d)[:n:len(*d)]
	*d = (*d)[n:]
	return b
}

func (d *decoder) word() uint32 { return binary.BigEndian.Uint32(d.take(4)) }

func (d *decoder) hyper() uint64 { return binary.BigEndian.Uint64(d.take(8)) }

func (d *decoder) opaque() []byte {
	n := int(d.word())
	return d.take(n + codec.Pad(n))[:n]
}

// optional skips an item of n bytes that may be absent.
func (d *decoder) optional(n int) {
	if d.word() != 0 {
		d.take(n)
	}
}
