package transport

import "time"

// progress times how long written bytes have gone without an acknowledgement. Ticks and Close sample it,
// so that the data path reads no clock. A stall is thus found up to a tick late, and never early.
type progress struct {
	at       time.Time // of the last sample that found some
	acked    uint64    // at that sample
	awaited  bool      // the peer owed an acknowledgement at the last sample
	linkLost bool      // a link's loss has restarted the time since
}

func (c *Conn) sampleProgressLocked() {
	p := &c.progress
	if c.out.acked > p.acked || !p.awaited && c.channel != nil {
		*p = progress{at: time.Now(), acked: c.out.acked}
	}
	p.awaited = c.out.unacked() > 0 || c.user != userOpen
}

// noteLinkLossLocked gives a resume its time, but only once: links that keep failing are no progress.
func (c *Conn) noteLinkLossLocked() {
	c.sampleProgressLocked()
	if p := &c.progress; !p.linkLost {
		p.at, p.linkLost = time.Now(), true
	}
}

// stalledForLocked returns the time since the last progress.
func (c *Conn) stalledForLocked() time.Duration {
	c.sampleProgressLocked()
	return time.Since(c.progress.at)
}
