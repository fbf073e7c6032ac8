// Package verbs is the interface between xprt and an RDMA device: reliable-connected queue pairs,
// completion queues, registered memory and a connection manager.
//
// It promises only what every real device does. Package ibv implements it on libibverbs and librdmacm,
// package soft in pure Go, and package verbstest checks an implementation. Features that some devices
// lack are optional interfaces ([Drainer], [WindowAllocator]).
//
// Every method may be called concurrently with any other, except that an object's Close must not
// overlap or precede another use of that object. The exceptions are stated: closing a [CQ] ends its
// Wait, and closing a [Listener] ends its Next. Objects are closed in this order: queue pairs, their
// endpoints, shared receive queues and completion queues, windows, regions, the protection domain.
// After a device is removed, closing its objects still succeeds and frees them.
package verbs

// A Device is one RDMA adapter. Devices are comparable: a provider returns the same value for as
// long as the adapter is present, and a new one if it is removed and returns. A Device holds no
// goroutine or descriptor of the provider's once all objects made from it are closed.
type Device interface {
	// Attr returns the device's name and limits.
	Attr() DeviceAttr
	// AllocPD allocates a protection domain.
	AllocPD() (PD, error)
	// CreateCQ creates a completion queue with room for size completions. It starts unarmed.
	CreateCQ(size int) (CQ, error)
}

// DeviceAttr describes a [Device].
type DeviceAttr struct {
	Name string

	MaxQPWR      int // work requests in one queue of a queue pair
	MaxCQE       int // completions in one CQ
	MaxSRQWR     int // receives in one SRQ; 0 if the device has no SRQs
	MaxReadDepth int // RDMA Reads in progress on one queue pair, in either role

	// Pinned says that registered memory counts against RLIMIT_MEMLOCK.
	Pinned bool
	// Windows says that type 2 memory windows work: the device's PDs are WindowAllocators.
	Windows bool
	// LooseWindows says that a window opens all of its region, whatever range it is bound to, as on Soft-RoCE.
	LooseWindows bool
	// LastWQE says that the device is known to raise EventLastWQE. Others may raise it too.
	LastWQE bool
	// NoLateFlush says that work posted in the error state may never complete, and that no
	// [Drainer] helps. Closing the queue pair is then the only way to get that work back.
	// On such a device a failed request may complete ahead of earlier Reads, one Read of a queue
	// pair may be flushed twice, and a Read that the peer refuses may complete as flushed.
	NoLateFlush bool
	// PinnedQueues says that the rings of queue pairs, SRQs and CQs count against RLIMIT_MEMLOCK.
	PinnedQueues bool
	// InKernel says that the host's kernel does the device's work, as with Soft-RoCE. Its answers and
	// its notifications then take many times as long as an adapter's.
	InKernel bool
	// DatagramConnect says that a connection request is a datagram, as on InfiniBand and RoCE. One that
	// is lost is sent again only after several seconds.
	DatagramConnect bool
}

// A PD is a protection domain: the keys of its regions are valid on its queue pairs alone.
type PD interface {
	// Register makes buf, which must not be empty, accessible to the device. The memory must stay
	// mapped and in place until the region is closed: map it outside the Go heap, or pin it.
	// Going over the locked-memory limit gives an error that matches syscall.ENOMEM.
	Register(buf []byte, access Access) (MR, error)
	// CreateSRQ creates a shared receive queue with room for depth receives.
	CreateSRQ(depth int) (SRQ, error)
	// Close fails while anything made from the domain is open.
	Close() error
}

// Access says what a device may do to registered memory, besides reading it for local work.
type Access uint8

// Access rights. On a region, AccessRemoteWrite needs AccessLocalWrite, as does a window that
// grants it.
const (
	AccessLocalWrite  Access = 1 << iota // the device may write it for local work
	AccessRemoteWrite                    // the peer may write it
	AccessRemoteRead                     // the peer may read it
	AccessBind                           // windows may be bound to it
	// AccessReadTarget, with AccessLocalWrite, marks memory that RDMA Reads fill. iWARP answers a
	// Read by writing under the region's key, so there it also grants AccessRemoteWrite.
	AccessReadTarget
)

// An MR is a registered memory region.
type MR interface {
	// Bytes returns the registered memory.
	Bytes() []byte
	// Addr returns the address by which a peer names the first byte, through RKey or a window.
	Addr() uint64
	// LKey returns the key for local work requests.
	LKey() uint32
	// RKey returns the key for the peer's RDMA Reads and Writes.
	RKey() uint32
	// Close deregisters the region: once it returns nil, the device touches the memory no more.
	// It fails while a window is bound to the region.
	Close() error
}

// A WindowAllocator is a [PD] that has type 2 memory windows. Use it only if [DeviceAttr].Windows
// is set.
type WindowAllocator interface {
	// AllocWindow allocates an unbound window.
	AllocWindow() (Window, error)
}

// A Window opens part of a region to the peer of one queue pair, from an [OpBind] until an
// [OpInvalidate]. If either is flushed, or the queue pair ends while the window is bound, its
// state is unknown and it must be closed.
type Window interface {
	// RKey returns the key that the window was allocated with. Each bind chooses the low 8 bits.
	RKey() uint32
	// Close revokes the window, bound or not, and frees it.
	Close() error
}

// A CQ is a completion queue. Adding a completion to a full one is fatal to it and to all its
// queue pairs.
type CQ interface {
	// Poll moves up to len(wcs) completions, oldest first, into wcs. It neither blocks nor
	// allocates, and returns fewer than len(wcs) only if it left the queue empty. One goroutine
	// polls at a time. An error is final: it matches ErrOverrun or ErrDeviceGone.
	Poll(wcs []WC) (int, error)
	// Arm asks for one notification, for the next completion added. Completions that are already
	// queued raise none, so poll again after arming.
	Arm() error
	// Wait parks the goroutine, holding no thread, until a notification is pending, and consumes
	// it. It may return with the queue empty. One goroutine waits at a time. An error is final:
	// it matches ErrClosed, ErrOverrun or ErrDeviceGone.
	Wait() error
	// Close ends a Wait and destroys the queue. It fails while a queue pair uses it.
	Close() error
}

// A QP is a reliable-connected queue pair. Its two queues each complete in order, and in no order
// relative to each other. A work request keeps its entry in its queue until its completion, or a later
// one of the same queue, has been polled.
type QP interface {
	// Num returns the number that completions carry. A new QP may get a closed one's number.
	Num() uint32
	// MaxInline returns the largest payload that may be posted with SendInline.
	MaxInline() int
	// PostSend queues wrs in order and returns how many it queued: all of them, unless it returns
	// an error. It neither blocks nor allocates, and does not keep wrs.
	PostSend(wrs []SendWR) (int, error)
	// PostRecv is PostSend for the receive queue. A QP on an SRQ has none.
	PostRecv(wrs []RecvWR) (int, error)
	// SetError moves the QP to the error state, where it may be already. Queued work requests,
	// unsignalled ones too, then complete with StatusFlushed. A late post, one made after that, may be
	// flushed, refused, or stranded. A stranded request does not complete until a [Drainer] runs, or
	// ever where [DeviceAttr].NoLateFlush is set. The peer need not be told.
	SetError() error
	// Close destroys the QP: once it returns nil, the device touches none of its buffers and
	// OnEvent is not called again. Its unpolled completions either stay in the CQ or vanish, and
	// a receive that it had taken from an SRQ may never complete.
	Close() error
}

// A Drainer is a [QP] that does not flush by itself what is posted in the error state.
type Drainer interface {
	// Drain makes the device flush every work request posted so far. The QP is in the error state.
	// It does not wait for the completions, and may be called again.
	Drain() error
}

// An SRQ is a receive queue shared by queue pairs. They take its receives in the order posted,
// and complete them on their own CQs. Receives that no QP has taken are never flushed.
type SRQ interface {
	// PostRecv is as for a [QP]. A receive's entry is freed when a QP takes it, or at the latest when
	// its completion is polled or that QP is closed.
	PostRecv(wrs []RecvWR) (int, error)
	// Close discards the receives. It fails while a queue pair uses the SRQ.
	Close() error
}

// QPConfig describes a queue pair to create.
type QPConfig struct {
	CQ        CQ  // takes the completions of both queues
	SRQ       SRQ // if not nil, receives come from it and RecvDepth is ignored
	SendDepth int
	RecvDepth int
	MaxInline int // the size asked for; QP.MaxInline says what the device allows

	// OnEvent, if not nil, is told of events on the QP, its endpoint and its device. It is called
	// from any goroutine, possibly inside a call on this QP or its peer, so it must not block or
	// call the provider.
	OnEvent func(Event)
}

// An Event is something that happened to a queue pair outside its completion queue.
type Event uint8

// Events. Any of them may be repeated.
const (
	// EventDisconnected says that the peer disconnected or went away, or that an accepted
	// connection was never established. The QP may still be in working state.
	EventDisconnected Event = iota + 1
	// EventQPError says that the device moved the QP to the error state.
	EventQPError
	// EventLastWQE says that a QP in the error state will take nothing more from its SRQ.
	EventLastWQE
	// EventAddrChange says that the interface changed beneath the connection.
	EventAddrChange
	// EventDeviceGone says that the device was removed or failed. Nothing more will complete.
	EventDeviceGone
)

// String describes the event.
func (e Event) String() string {
	switch e {
	case EventDisconnected:
		return "the peer disconnected"
	case EventQPError:
		return "the queue pair failed"
	case EventLastWQE:
		return "last WQE reached"
	case EventAddrChange:
		return "the interface's address changed"
	case EventDeviceGone:
		return "the device is gone"
	}
	return "unknown event"
}
