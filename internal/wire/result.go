package wire

import (
	"context"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/quota"
)

const (
	// MaxText limits the text that explains a status.
	MaxText = 512
	// maxSpare is the most that results are given beyond what has been written.
	maxSpare = 1 << 20
)

// A Result is the outcome of a call.
type Result struct {
	Status codec.Status
	Parts  [][]byte // the results, in order
	Size   int      // the bytes in Parts
	Data   []byte   // the bulk result, if the caller takes that apart

	spare   []byte // room for more; it follows the last part if adjoins is set
	adjoins bool
	buffers [][]byte      // from GetBuffer, to be given back
	first   [1 << 10]byte // small results need no other memory, and no quota
	begun   bool          // first is in use
}

func (r *Result) reset() {
	for _, b := range r.buffers {
		PutBuffer(b)
	}
	clear(r.buffers)
	clear(r.Parts)
	r.Status, r.Parts, r.Size, r.Data = codec.Status{}, r.Parts[:0], 0, nil
	r.spare, r.adjoins, r.buffers, r.begun = nil, false, r.buffers[:0], false
}

// fill copies p, for which there is room.
func (r *Result) fill(p []byte) {
	n := copy(r.spare, p)
	switch last := len(r.Parts) - 1; {
	case n == 0:
	case r.adjoins:
		r.Parts[last] = r.Parts[last][:len(r.Parts[last])+n]
	default:
		r.Parts, r.adjoins = append(r.Parts, r.spare[:n]), true
	}
	r.spare, r.Size = r.spare[n:], r.Size+n
}

// Append adds p to the results where it is. It must not change until the reply has been sent.
func (r *Result) Append(p []byte) {
	r.Parts, r.Size, r.adjoins = append(r.Parts, p), r.Size+len(p), false
}

// Write adds a copy of p to the results, once there is room.
func (in *Incoming) Write(ctx context.Context, p []byte) error {
	r := &in.Result
	if !r.begun {
		r.spare, r.begun = r.first[:], true
	}
	if len(p) <= len(r.spare) {
		r.fill(p)
		return nil
	}
	b, err := in.grow(ctx, max(len(p), min(r.Size, maxSpare)))
	if err != nil {
		return err
	}
	defer in.Claim.Settle()
	r.spare, r.adjoins = b[:cap(b)], false
	r.fill(p)
	return nil
}

// CopyData makes a copy of p the bulk result, once there is room.
func (in *Incoming) CopyData(ctx context.Context, p []byte) error {
	b, err := in.grow(ctx, len(p))
	if err != nil {
		return err
	}
	defer in.Claim.Settle()
	in.Result.Data = b[:copy(b, p)]
	return nil
}

// grow returns memory for results. It counts as in transit until Settle, so that the handlers of a peer that reads
// slowly do not all copy theirs at once.
func (in *Incoming) grow(ctx context.Context, n int) ([]byte, error) {
	if err := in.Claim.Acquire(ctx, BufferSize(n), quota.Outbound); err != nil {
		return nil, err
	}
	b := GetBuffer(n)
	in.Result.buffers = append(in.Result.buffers, b)
	return b, nil
}
