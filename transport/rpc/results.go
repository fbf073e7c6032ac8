package rpc

import (
	"encoding/binary"
	"fmt"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/internal/wire"
)

// These are the methods of a Reply. They run under the invocation's mu, while the call is open.

// checkLocked returns the call's first error, after it has checked that the results may grow by n bytes.
func (v *invocation) checkLocked(n int) error {
	result := &v.in.Result
	if size := int64(result.Size) + int64(len(result.Data)) + int64(n); size > int64(v.in.Limit)+wire.PayloadSlack {
		return v.noteLocked(wire.TooLarge("results", size, v.in.Limit))
	}
	return v.err
}

// noteLocked keeps the first error, which fails the call.
func (v *invocation) noteLocked(err error) error {
	if v.err == nil {
		v.err = err
	}
	return err
}

func (v *invocation) writeLocked(p []byte) error {
	if err := v.checkLocked(len(p)); err != nil {
		return err
	}
	return v.noteLocked(v.in.Write(&v.ctx, p))
}

func (v *invocation) allocLocked(n int) ([]byte, error) {
	switch {
	case n < 0:
		return nil, v.noteLocked(fmt.Errorf("invalid size %d for Reply.Alloc", n))
	case n > v.in.Limit:
		return nil, v.noteLocked(wire.TooLarge("results", int64(n), v.in.Limit))
	}
	b, err := v.in.Alloc(&v.ctx, n)
	return b, v.noteLocked(err)
}

// writeDataLocked adds p as an opaque. If that is lent, it is sent from where it is.
func (v *invocation) writeDataLocked(p []byte, lent bool) error {
	in, apart := v.in, v.in.TakesData
	padding := make([]byte, 3)[:codec.Pad(len(p))]
	if apart {
		padding = nil
	}
	if err := v.checkLocked(4 + len(p) + len(padding)); err != nil {
		return err
	}
	if err := v.writeLocked(binary.BigEndian.AppendUint32(make([]byte, 0, 4), uint32(len(p)))); err != nil {
		return err
	}
	in.TakesData = false
	// A small copy is cheap, and frees the handler to change its arguments.
	inPlace := lent || len(p) > maxCopied && in.Holds(p)
	switch {
	case apart && inPlace:
		in.Result.Data = p
	case apart:
		return v.noteLocked(in.CopyData(&v.ctx, p))
	case inPlace:
		in.Result.Append(p)
	default:
		_ = v.writeLocked(p) // its error comes again
	}
	return v.writeLocked(padding)
}

// maxCopied is the most that WriteData copies of the call's own memory.
const maxCopied = 4 << 10

func (v *invocation) lendLocked(p []byte, done func()) error {
	buffer := region.UseBuffer(p)
	v.in.WhenSent(func() { endLending(buffer, done) })
	return v.writeDataLocked(p, true)
}

// endLending gives lent memory back to the service. Either argument may be nil.
func endLending(buffer *region.Buffer, done func()) {
	buffer.Done()
	if done != nil {
		go done()
	}
}
