package wire

import (
	"context"
	"net"
	"slices"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/quota"
)

// NoData is the DataSize of a call that has no Data, or whose caller cannot say where that starts.
const NoData = -1

// An Incoming is one call as its server sees it: what has come, the memory that it holds, and its outcome.
// The wire reuses it once the reply has been sent.
type Incoming struct {
	Header
	Body   Body
	Stream Stream // nil unless the call has one
	Claim  quota.Claim
	Limit  int // the largest size of the results

	// Set by Load.
	Flavor     uint32
	Credential []byte
	Metadata   map[string]string
	Args       []byte

	Result Result

	ctx      atomic.Pointer[Context] // the handler's, or cancelledEarly after Cancel
	given    [][]byte                // buffers that the handler may keep
	released int                     // how many of those, from the first, may be reused
	whenSent []func()
}

// A Header is what is known of a call before its arguments.
type Header struct {
	Proc
	XID       uint32
	Level     int
	Deadline  time.Time
	Remote    net.Addr // nil if it is the peer's only address
	DataSize  int      // or NoData
	TakesData bool     // the caller wants the bulk result apart
	Foreign   bool     // it is not xprt, so it takes only XDR and the standard's statuses
}

// A Body is the rest of a call, which its wire fetches when it is asked. Both methods may fail with a [*Failure].
type Body interface {
	// Load fetches the arguments. Unless apart is set, they end in the call's Data as an opaque.
	Load(ctx context.Context, apart bool) error
	// LoadData follows a Load that left the Data apart. It fetches that to into, or if into is nil to new memory.
	LoadData(ctx context.Context, into []byte) ([]byte, error)
}

var cancelledEarly = new(Context)

// Bind makes ctx the call's context.
func (in *Incoming) Bind(ctx *Context) {
	ctx.deadline, ctx.level = in.Deadline, in.Level
	if !in.ctx.CompareAndSwap(nil, ctx) {
		ctx.Cancel()
	}
}

// Cancel ends the call's context, before Bind too. It may run beside any method but Reset.
func (in *Incoming) Cancel() {
	if ctx := in.ctx.Swap(cancelledEarly); ctx != nil && ctx != cancelledEarly {
		ctx.Cancel()
	}
}

// Allocate returns n bytes for arguments that have yet to come, once there is room.
func (in *Incoming) Allocate(ctx context.Context, n int) ([]byte, error) {
	if err := in.Claim.Acquire(ctx, BufferSize(n), quota.Inbound); err != nil {
		return nil, err
	}
	return GetBuffer(n), nil
}

// Give notes that the handler is about to see b, which is from GetBuffer.
func (in *Incoming) Give(b []byte) {
	if cap(b) > 0 {
		in.given = append(in.given, b)
	}
}

// Alloc returns n zeros for the handler, once there is room.
func (in *Incoming) Alloc(ctx context.Context, n int) ([]byte, error) {
	if err := in.Claim.Acquire(ctx, BufferSize(n), quota.Outbound); err != nil {
		return nil, err
	}
	defer in.Claim.Settle()
	b, used := getBuffer(n)
	if used {
		clear(b)
	}
	in.Give(b)
	return b[:n:n], nil
}

// Holds reports whether p, which is not empty, lies in memory that the handler was given.
func (in *Incoming) Holds(p []byte) bool {
	return slices.ContainsFunc(in.given, func(b []byte) bool { return Within(p, b) })
}

// Release notes that the handler keeps nothing of what it has been given so far.
func (in *Incoming) Release() { in.released = len(in.given) }

// WhenSent has f called once the reply has been sent, or never will be. f must not block.
func (in *Incoming) WhenSent(f func()) { in.whenSent = append(in.whenSent, f) }

// Fail replaces the results with a status and its text.
func (in *Incoming) Fail(status codec.Status, text string) {
	in.Result.reset()
	in.Result.Status = status
	_ = in.Write(context.Background(), []byte(text[:min(len(text), MaxText)])) // it fits Result.first, so it never waits
}

// Reset frees all that the call holds.
func (in *Incoming) Reset() {
	in.Result.reset()
	for _, b := range in.given[:in.released] {
		PutBuffer(b)
	}
	in.Claim.Release()
	for _, f := range in.whenSent {
		f()
	}
	clear(in.given)
	clear(in.whenSent)
	in.given, in.released, in.whenSent = in.given[:0], 0, in.whenSent[:0]
	in.Header, in.Body, in.Stream = Header{}, nil, nil
	in.Flavor, in.Credential, in.Metadata, in.Args = 0, nil, nil, nil
	in.ctx.Store(nil)
}
