package transport

import (
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
)

const (
	// headroom is how many round trips of data a blocked peer gets room for. Credits and window come back in
	// batches, so two would only just fill the path.
	headroom = 3
	// maxStep is the most that a size is multiplied by at a time.
	maxStep = 8
	// maxWaste bounds how many times its length a short frame counts, so that a chatty peer gets no large buffers.
	maxWaste = 4
)

// A tuner decides how many bytes the peer may have in flight, which sets both the window and the number of receives.
// While the peer says that it is blocked, that is a multiple of what arrives and is read in a round trip. Otherwise it
// decays.
type tuner struct {
	receiveSize int // the payload that each of the link's receives stands for

	size   int // the bytes of receive buffers to have
	window int // size without what short frames waste; a window that large would only queue on the path
	least  int // the size that the link has without borrowing
	busy   int // the least size for a blocked peer, since a few of an SRQ's small buffers are slow on any path
	most   int

	// The current measurement of the rate.
	measuring bool
	waiting   bool          // the peer is blocked, and too little has been read to tell the rate
	since     time.Duration // by link.Now
	consumed  uint64        // what the user had read when it began
	bytes     int           // the data that has arrived since
	load      int           // like bytes, but short frames count for more, since each takes a whole receive buffer

	// Since the last review.
	reviewed  time.Duration
	frames    int // frames with data
	blocked   bool
	roundTrip time.Duration // as the peer last gave it
}

// arrived notes a frame with n bytes of data, and what the user has read so far.
func (t *tuner) arrived(n int, consumed uint64) {
	t.frames++
	if !t.measuring {
		t.measureFrom(link.Now(), consumed)
	}
	t.bytes += n
	t.load += min(maxWaste*n, t.receiveSize)
}

func (t *tuner) measureFrom(now time.Duration, consumed uint64) {
	t.measuring, t.since, t.consumed, t.bytes, t.load = true, now, consumed, 0, 0
}

func (t *tuner) peerBlocked(roundTrip time.Duration) {
	t.blocked, t.waiting, t.roundTrip = true, true, roundTrip
}

// adjust picks new sizes for a blocked peer, and returns false if too little has been read to tell the rate. The sizes
// shrink if it is the path or the reader that holds the peer up.
func (t *tuner) adjust(consumed uint64) bool {
	switch {
	case t.size < t.busy:
		t.size = min(2*t.size, t.busy)
		t.window = t.size
	case t.measuring && consumed-t.consumed >= uint64(max(t.size/4, t.busy/2)):
		now := link.Now()
		t.size, t.window = t.step(t.size, t.load, now), t.step(t.window, t.bytes, now)
		t.measureFrom(now, consumed)
	default:
		return false
	}
	t.waiting = false
	return true
}

// step returns the next value of size, given the bytes that have arrived since the measurement began.
func (t *tuner) step(size, bytes int, now time.Duration) int {
	inRoundTrip := float64(bytes) * float64(t.roundTrip) / float64(max(now-t.since, 1))
	next := int(min(headroom*inRoundTrip, maxStep*float64(size)))
	return min(max(next, size-size/8, t.busy), t.most)
}

// review shrinks the size if the peer has not been blocked since the last review: to half, or to what the peer has used
// if that is less. It returns how many frames have come since then, or false if it is too early to tell.
func (t *tuner) review() (frames int, ok bool) {
	now := link.Now()
	if now-t.reviewed < headroom*t.roundTrip {
		return 0, false
	}
	if !t.blocked {
		t.size = max(t.least, min(t.size/2, t.frames*t.receiveSize))
		t.window = min(t.window, t.size)
		t.measuring, t.waiting = false, false
	}
	frames = t.frames
	t.reviewed, t.frames, t.blocked = now, 0, false
	return frames, true
}

// startTuningLocked starts each link at the smallest sizes, since it may be on another path than the last.
func (ch *channel) startTuningLocked() {
	c := ch.conn
	shape := ch.link.Shape()
	receiveSize := shape.RecvSize - 2*codec.FrameHeaderSize
	least := min(ch.link.InitialCredits()*receiveSize, firstWindow)
	ch.tuner = tuner{
		receiveSize: receiveSize, reviewed: ch.since,
		size: least, window: least, least: least, busy: least, most: max(min(int(c.maxWindow), shape.MaxRecvDepth*receiveSize), firstWindow),
	}
	if ch.link.Shared() {
		ch.tuner.busy = firstWindow
	}
	ch.limitSent = c.window
	ch.retuneLocked()
}

func (ch *channel) retuneLocked() {
	ch.wantedReceives = max(ch.link.InitialCredits(), ch.tuner.size/ch.tuner.receiveSize)
	ch.conn.resizeWindowLocked(uint64(min(ch.tuner.window, ch.tuner.size)))
}

// fitLocked gives the link the receives that the tuner wants, and the send contexts that its credits can use.
func (ch *channel) fitLocked() {
	if ch.tuner.waiting && ch.tuner.adjust(ch.conn.in.consumed) {
		ch.retuneLocked()
		ch.link.RequestTick()
	}
	credits := &ch.credits
	credits.setPosted(ch.link.FitReceives(ch.wantedReceives, credits.granted))
	plenty := credits.held > ch.baseSends && (ch.conn.moved || credits.surplus > 0)
	if (plenty || ch.conn.out.unsent() > 0 && credits.held > 0) && ch.sender.FitLocked(credits.held) {
		ch.link.RequestTick()
	}
}

// shrinkLocked gives back what the Conn has borrowed and does not use. It runs at each tick, and asks for more ticks
// until everything is back.
func (ch *channel) shrinkLocked() {
	c := ch.conn
	if frames, ok := ch.tuner.review(); ok {
		ch.retuneLocked()
		ch.fitLocked()
		// What the peer is about to use comes back without a recall.
		unused := ch.link.Receives()-ch.wantedReceives > frames || c.unusedWindowLocked() > uint64(frames*ch.tuner.receiveSize)
		if unused && !ch.recalling {
			ch.recalling = true
			ch.askFlags |= codec.FrameRecall
			c.in.window.limit = 0 // advertise computes the lower limit
		}
	}
	ch.rttSampler.tick()
	sends := !c.moved && ch.sender.FitLocked(0)
	if c.trimWindowsLocked() || sends || ch.tuner.size > ch.tuner.least || ch.link.Receives() > ch.link.InitialCredits() {
		ch.link.RequestTick()
	}
}

// sampleEvery is how many round trips a sender must have been blocked for before it measures again. A sample stops its
// data for two.
const sampleEvery = 64

// An rttSampler measures a blocked sender's round trip, for the peer's tuner. The handshake's measurement may be out of
// date. One taken under load includes the queue that the window itself has built, so the window would grow without end.
// So, like BBR, the sender now and then lets the path drain, and times one frame on its own.
type rttSampler struct {
	state   samplerState
	since   time.Duration // by link.Now: when the state began
	awaited uint64        // the acknowledgement that ends the state
	drained time.Duration // how long the draining took
	blocked bool          // the sender has been blocked since the last tick
}

type samplerState uint8

const (
	samplerIdle     samplerState = iota // the sender is not blocked
	samplerWaiting                      // the sender is blocked, but not for long enough yet
	samplerDraining                     // data is held back until all before it is acknowledged
	samplerReady                        // the next frame is timed
	samplerTiming                       // data is held back until that is acknowledged
	samplerDone                         // lasts until the next tick, so that a short path is not sampled all the time
)

// holds reports whether data must wait.
func (p *rttSampler) holds() bool { return p.state == samplerDraining || p.state == samplerTiming }

// sampleRTTLocked advances the sampler for a frame with data, and asks for an answer to that frame if the sampler needs
// one.
func (ch *channel) sampleRTTLocked(frame *codec.Frame) {
	c, p := ch.conn, &ch.rttSampler
	bulk := ch.blocked && c.out.unacked() >= firstWindow/2 && c.maxWindow > firstWindow
	p.blocked = p.blocked || bulk
	switch {
	case p.state == samplerIdle && bulk:
		p.state, p.since = samplerWaiting, link.Now()
	case p.state == samplerReady, p.state == samplerWaiting && bulk && link.Now()-p.since >= sampleEvery*c.roundTrip:
		p.state, p.since, p.awaited = p.state+1, link.Now(), c.out.sent
		frame.Flags |= codec.FramePing
	}
}

// acknowledged follows a frame that arrives while data is held back. It updates roundTrip when the sample is complete.
func (p *rttSampler) acknowledged(acked uint64, roundTrip *time.Duration) {
	if acked < p.awaited {
		return
	}
	took := link.Now() - p.since
	if p.state == samplerDraining {
		p.state, p.drained = samplerReady, took
		return
	}
	p.state, *roundTrip = samplerDone, min(took, p.drained) // a pause of the peer may have lengthened either
}

func (p *rttSampler) tick() {
	if p.state == samplerDone || p.state == samplerWaiting && !p.blocked {
		p.state = samplerIdle
	}
	p.blocked = false
}
