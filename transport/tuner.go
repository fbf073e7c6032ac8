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

// A tuner decides how many bytes the peer may have on their way, which sets both the window and the receives.
// While the peer says that it is blocked, that is a multiple of what comes, and is read, in a round trip. Otherwise it decays.
type tuner struct {
	receiveSize int // the payload that each of the link's receives stands for

	size   int // for the receives
	window int // the same without what short frames waste, which would only queue on the path
	least  int // what the link has without borrowing
	busy   int // what a blocked peer gets however short the path: an SRQ's small buffers are slow in small numbers
	most   int

	// The rate is measured from here.
	measuring bool
	waiting   bool          // the peer is blocked, and too little has been read to tell the rate
	since     time.Duration // by link.Now
	consumed  uint64
	bytes     int // that have come
	load      int // the same, with short frames counted as longer, since each takes a whole receive

	// Since the last review.
	reviewed  time.Duration
	frames    int // with data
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

// peerBlocked notes the peer's word for that.
func (t *tuner) peerBlocked(roundTrip time.Duration) {
	t.blocked, t.waiting, t.roundTrip = true, true, roundTrip
}

// adjust sizes for a peer that waits, and reports whether it could. The size shrinks if the path or the reader is
// what holds the peer up.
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

// step returns what follows size, given the bytes that have come by now.
func (t *tuner) step(size, bytes int, now time.Duration) int {
	inRoundTrip := float64(bytes) * float64(t.roundTrip) / float64(max(now-t.since, 1))
	next := int(min(headroom*inRoundTrip, maxStep*float64(size)))
	return min(max(next, size-size/8, t.busy), t.most)
}

// review takes back what a peer that was not blocked has done without: half, or all that it has not used even once.
// It returns the frames that have come since the last review, unless it is too early to tell.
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

// startTuningLocked starts a new link from the least, since its path may be another.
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
	credits.back(ch.link.FitReceives(ch.wantedReceives, credits.granted))
	plenty := credits.held > ch.baseSends && (ch.conn.moved || credits.surplus > 0)
	if (plenty || ch.conn.out.unsent() > 0 && credits.held > 0) && ch.sender.FitLocked(credits.held) {
		ch.link.RequestTick()
	}
}

// shrinkLocked runs at each tick, and asks for more of them until all that was borrowed is back.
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
			c.in.window.limit = 0 // so that it is computed afresh
		}
	}
	ch.pathProbe.tick()
	sends := !c.moved && ch.sender.FitLocked(0)
	if c.trimWindowsLocked() || sends || ch.tuner.size > ch.tuner.least || ch.link.Receives() > ch.link.InitialCredits() {
		ch.link.RequestTick()
	}
}
