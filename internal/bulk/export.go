package bulk

import (
	"slices"
	"sync"
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/fifo"
	"github.com/goxprt/xprt/internal/link"
)

const (
	// ExportSegment is the most that one key to a user's export opens. Every device binds a window to that much.
	ExportSegment = 1 << 30
	// offerSegment is the same for an offer. Each is a step of progress, and may be a copy in pinned memory.
	offerSegment = 1 << 20
)

// An Export is memory that a peer may ask for keys to.
type Export struct {
	Handle codec.Handle
	parts  [][]byte  // the memory, in order
	room   [2][]byte // for parts, which are seldom more

	// mu comes after all endpoints' locks, and before the quota's.
	mu       sync.Mutex
	closing  bool
	keys     fifo.List[*issuedKey] // on any link
	users    int                   // keys and copies that may touch the memory
	unused   link.Signal           // is set when the last user has gone
	onUnused func()                // is called when the last user has gone; may be nil
	exposed  bool                  // a device would not let go of it
	moved    func(n int)           // is told of an offer's progress; may be nil
	pulled   int64                 // the bytes that the peer has reported
	reads    int64                 // the Reads that the peer has reported
}

// NewExport returns the export of parts. Any Buffer that they lie in stays open until Close has returned.
func NewExport(h codec.Handle, parts ...[]byte) *Export {
	x := &Export{Handle: h}
	x.parts = append(x.room[:0], parts...)
	return x
}

func isOffer(h codec.Handle) bool { return h.Token == 0 }

func segmentSize(h codec.Handle) int64 {
	if isOffer(h) {
		return offerSegment
	}
	return ExportSegment
}

// bounds returns where a segment starts and its size, which is not positive if there is no such segment.
func bounds(name codec.KeyName) (start, size int64) {
	start = int64(name.Segment) * segmentSize(name.Handle)
	return start, min(segmentSize(name.Handle), name.Handle.Size-start)
}

// appendSpans appends the memory of a segment to spans.
func (x *Export) appendSpans(spans [][]byte, name codec.KeyName) [][]byte {
	skip, left := bounds(name)
	for _, part := range x.parts {
		from := min(skip, int64(len(part)))
		n := min(left, int64(len(part))-from)
		if skip, left = skip-from, left-n; n > 0 {
			spans = append(spans, part[from:from+n])
		}
	}
	return spans
}

// Use returns the memory of a user's export for a copy, or nil if it is closing. Unless it returns nil, Done must follow.
func (x *Export) Use() []byte {
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.closing {
		return nil
	}
	x.users++
	return x.parts[0]
}

// Done ends a use.
func (x *Export) Done() {
	x.mu.Lock()
	var last func()
	if x.users--; x.users == 0 {
		x.unused.Notify()
		last = x.onUnused
	}
	x.mu.Unlock()
	if last != nil {
		last()
	}
}

// AwaitLostKeys returns when no Write can land through a key whose link has been lost. A peer repeats its Writes on the
// next link of the same Conn, so whatever opens the export to that comes after this.
func (x *Export) AwaitLostKeys() {
	if !x.Handle.Writable {
		return
	}
	x.mu.Lock()
	keys := slices.Collect(x.keys.All)
	x.mu.Unlock()
	for _, k := range keys {
		if freed := k.lost.Load(); freed != nil {
			<-*freed
		}
	}
}

// Close returns once nothing can reach the memory, and reports whether that is so. One goroutine calls it.
func (x *Export) Close() (revoked bool) {
	x.recall(RecallGrace)
	x.await(nil, nil)
	return x.revoked()
}

func (x *Export) revoked() bool {
	x.mu.Lock()
	defer x.mu.Unlock()
	return !x.exposed
}

// recall starts to revoke all keys, and has no more made.
func (x *Export) recall(grace time.Duration) {
	var keys []*issuedKey
	x.startClosing(func(k *issuedKey) { keys = append(keys, k) })
	for _, k := range keys {
		k.recall(grace)
	}
}

// startClosing has no more keys made, and calls each for those that there are, under mu.
func (x *Export) startClosing(each func(*issuedKey)) {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.closing, x.moved = true, nil
	for k := range x.keys.All {
		each(k)
	}
}

// keysToLocked returns how many keys a segment has on one link.
func (x *Export) keysToLocked(name codec.KeyName, on *channel) (n int) {
	for k := range x.keys.All {
		if k.ch == on && k.name.Segment == name.Segment {
			n++
		}
	}
	return n
}

// whenUnused calls f once the last user of a closing export has gone, which may be now.
func (x *Export) whenUnused(f func()) {
	x.mu.Lock()
	x.users++
	x.onUnused = f
	x.mu.Unlock()
	x.Done()
}

// await reports whether the last user has gone before cancel is done. Meanwhile it polls l. Both may be nil.
func (x *Export) await(l *link.Link, cancel link.Canceller) bool {
	x.mu.Lock()
	defer x.mu.Unlock()
	for woken := true; woken && x.users > 0; {
		var armed *link.Link
		if x.keys.Len() > 0 && l == nil {
			armed = x.keys.Peek().ch.link
		}
		x.unused.Reset()
		x.mu.Unlock()
		armed.WhileArmed(func() { woken = x.unused.Wait(l, cancel) })
		x.mu.Lock()
	}
	return x.users == 0
}
