package xgrpc

import (
	"encoding/binary"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

// This file is the bytes around messages. The package comment has the layouts.

// The first byte of each message of a stream.
const (
	kindMessage byte = iota
	kindHeader
	kindTrailer
)

// maxValues limits metadata, whose values take far more memory than bytes on the wire.
const maxValues = 1 << 14

var (
	errMalformed     = status.Error(codes.Internal, "xgrpc: the peer has sent something malformed; both ends must use package xgrpc")
	errTooManyValues = status.Errorf(codes.ResourceExhausted, "xgrpc: metadata has over %d values; move some into the message", maxValues)
)

func appendString(b []byte, s string) []byte {
	return append(binary.AppendUvarint(b, uint64(len(s))), s...)
}

func appendMetadata(b []byte, md metadata.MD) []byte {
	count := 0
	for _, values := range md {
		count += len(values)
	}
	b = binary.AppendUvarint(b, uint64(count))
	for key, values := range md {
		for _, value := range values {
			b = appendString(appendString(b, key), value)
		}
	}
	return b
}

// A parser takes fields off the front of rest, and copies them. After an error they are empty.
type parser struct {
	rest []byte
	err  error
}

func (p *parser) fail(err error) {
	if p.rest = nil; p.err == nil {
		p.err = err
	}
}

// count returns a number of things that each take a byte or more.
func (p *parser) count() int {
	n, size := binary.Uvarint(p.rest)
	if size <= 0 || n > uint64(len(p.rest)-size) {
		p.fail(errMalformed)
		return 0
	}
	p.rest = p.rest[size:]
	return int(n)
}

func (p *parser) string() string {
	n := p.count()
	s := string(p.rest[:n])
	p.rest = p.rest[n:]
	return s
}

// metadata returns nil if there is none.
func (p *parser) metadata() metadata.MD {
	n := p.count()
	if n > maxValues {
		p.fail(errTooManyValues)
	}
	if n == 0 || p.err != nil {
		return nil
	}
	md := make(metadata.MD)
	for range n {
		key := p.string()
		md[key] = append(md[key], p.string())
	}
	if p.err != nil {
		return nil
	}
	return md
}
