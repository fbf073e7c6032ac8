package bulk

import (
	"math"
	"time"

	"github.com/goxprt/xprt/codec"
)

// The owner of memory sees nothing of the Reads and Writes on it. On a slow path it would take a long transfer for a
// peer that has stopped. So a pull reports its progress, and Writes leave gaps for the Conn's frames.

const (
	// progressInterval is how long a pull goes without a report, and how long Writes may hold up what is posted behind them.
	progressInterval = time.Second
	// minWriteLimit is the bytes of Writes that may be in progress on any path: as much as a frame.
	minWriteLimit = 64 << 10
)

// noteProgressLocked is called when a work request of n bytes has completed.
func (t *transfer) noteProgressLocked(n int) {
	ch := t.ch
	t.crossed += n
	switch {
	case t.write:
		// A short transfer is too quick to show the path's rate, so only a long one lowers the estimate.
		took := time.Since(t.began)
		perInterval := int(min(float64(t.crossed)*float64(progressInterval)/float64(max(took, 1)), math.MaxInt32))
		if perInterval > ch.writeLimit || took > progressInterval {
			ch.writeLimit = max(perInterval, minWriteLimit)
		}
	case t.moved != nil && t.completed < len(t.wrs) && time.Since(t.began) >= progressInterval:
		t.moved(0)
		ch.tellLocked(codec.KeyMessage{Action: codec.KeyProgress, ID: t.keys[0].answer.ID})
	}
}

func (ch *channel) takeProgressLocked(m *codec.KeyMessage) {
	if k := ch.issued[m.ID]; k != nil && k.state == held && isOffer(k.name.Handle) && k.export.noteRead() {
		ch.pulledAt = time.Now()
	}
}

// noteRead takes the report of one Read, and returns false once there have been more than the offer needs.
func (x *Export) noteRead() bool {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.reads++
	return x.progressLocked(0, x.reads*maxRequest)
}

// notePulled is noteRead for a whole segment of n bytes.
func (x *Export) notePulled(n int) bool {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.pulled += int64(n)
	return x.progressLocked(n, x.pulled)
}

func (x *Export) progressLocked(n int, total int64) bool {
	if total > x.Handle.Size {
		return false
	}
	if x.moved != nil {
		x.moved(n)
	}
	return true
}
