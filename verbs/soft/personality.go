package soft

// A Personality gives a device the traits of real ones. Package verbs allows all of them except
// NeverFlush and OvertakenReads. The zero value is the default device.
type Personality struct {
	Name string // appended to the device's name

	LatePosts  LatePosts  // what becomes of work posted in the error state
	FlushOrder FlushOrder // which of a queue pair's queues flushes first

	// SilentFlush makes flushed completions raise no notification.
	SilentFlush bool
	// NeverFlush makes a queue pair in the error state flush nothing and raise no EventLastWQE, so
	// that a drain never ends, as on a dead device.
	NeverFlush bool
	// OvertakenReads lets later requests complete while a Read has neither completed nor filled
	// its buffer, as siw does without a fence. The Read follows once they have been polled.
	OvertakenReads bool
	// RepeatedFlush makes the first Read that a queue pair flushes complete twice, as siw may. Only
	// a device with LateLost is allowed that.
	RepeatedFlush bool
	// FlushBeforeReject makes a rejected Connect fail the queue pair and flush its receives a
	// moment before it returns, as iWARP does.
	FlushBeforeReject bool
	// OwnPort makes Listen with BesideTCP fail with verbs.ErrNeedsOwnPort, as iWARP does. Over TCP
	// it always fails so.
	OwnPort bool
	// Garbage fills the fields of a completion that its status and queue leave undefined.
	Garbage bool
	// LateSuccess lets work succeed after a disconnect, until the queue pair is in the error state.
	// Messages under way still arrive. Over TCP, later Sends and Writes succeed and are lost.
	LateSuccess bool
	// NoLastWQE suppresses EventLastWQE.
	NoLastWQE bool
	// LoseSRQRecv drops, without a completion, the receive that a queue pair had taken from its SRQ
	// when it failed in mid-message. In memory no message is ever half delivered. There, if NoLastWQE
	// is set too, the first Send to reach the failed queue pair loses a receive instead.
	LoseSRQRecv bool
	// PurgeOnClose makes a closed queue pair's unpolled completions vanish. By default they linger.
	PurgeOnClose bool
	// ReuseQPNums gives a new queue pair the number of the one closed last.
	ReuseQPNums bool
	// PadPrivateData pads private data with zeros to its largest size, as InfiniBand does.
	PadPrivateData bool
	// LooseWindows makes a window open all of its region, and sets DeviceAttr.LooseWindows.
	LooseWindows bool
	// Pinned sets DeviceAttr.Pinned. Nothing is really locked in memory.
	Pinned bool
	// PinnedQueues sets DeviceAttr.PinnedQueues.
	PinnedQueues bool

	// These limits are as in verbs.DeviceAttr. Zero means the default.
	MaxQPWR, MaxCQE, MaxSRQWR, MaxReadDepth int
	// These remove features. With NoRNR a Send that finds no receive fails at once, as on iWARP.
	NoSRQ, NoInline, NoWindows, NoRNR bool
}

// LatePosts says what a device does with work posted to a queue pair in the error state.
type LatePosts uint8

// Ways to treat late posts.
const (
	LateFlushed  LatePosts = iota // flush it
	LateStranded                  // keep it until Drain; only then is the QP a verbs.Drainer
	LateRefused                   // return an error from the post
	LateLost                      // take it and never complete it; sets DeviceAttr.NoLateFlush
)

// A FlushOrder holds back one queue's flushed completions until the other's have been polled.
type FlushOrder uint8

// Flush orders.
const (
	FlushTogether   FlushOrder = iota // hold back neither
	FlushSendsFirst                   // hold back the receives
	FlushRecvsFirst                   // hold back the sends
)

// Personalities returns named presets, the default device first. A correct user of package verbs
// works on all of them, and between them they have every trait that package verbs allows.
func Personalities() []Personality {
	return []Personality{
		{Name: "default"},
		{
			Name: "stranding", LatePosts: LateStranded, FlushOrder: FlushSendsFirst,
			NoLastWQE: true, LoseSRQRecv: true, PadPrivateData: true,
		},
		{
			Name: "refusing", LatePosts: LateRefused, FlushOrder: FlushRecvsFirst,
			LateSuccess: true, Garbage: true, NoLastWQE: true, NoWindows: true,
		},
		{
			Name: "purging", SilentFlush: true, PurgeOnClose: true, ReuseQPNums: true,
			Garbage: true, PadPrivateData: true, Pinned: true, LooseWindows: true,
		},
		{
			Name: "lingering", FlushOrder: FlushRecvsFirst, ReuseQPNums: true, LateSuccess: true,
			MaxQPWR: 32, MaxCQE: 1024, MaxSRQWR: 128, MaxReadDepth: 2,
		},
		{
			Name: "tiny", FlushOrder: FlushSendsFirst, MaxQPWR: 8, MaxCQE: 256, MaxReadDepth: 1,
			NoSRQ: true, NoInline: true, NoWindows: true,
		},
		{
			Name: "iwarp", LatePosts: LateLost, RepeatedFlush: true, FlushBeforeReject: true, NoRNR: true,
			NoLastWQE: true, NoWindows: true, Pinned: true, PinnedQueues: true, OwnPort: true,
		},
	}
}
