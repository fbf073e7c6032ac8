package rpc

import (
	"cmp"
	"fmt"
	"slices"
	"time"
)

const (
	// suspectAfter is how many links a call loses before it is resent alone.
	suspectAfter = 2
	// maxStrikes is how many trials in a row convict it.
	maxStrikes = 5

	minTrial = 5 * time.Millisecond
	minQuiet = 10 * time.Millisecond
	maxQuiet = 8 * time.Second
	// maxLife is the longest that a link can outlive the sending of a call that is to blame.
	maxLife = maxQuiet / 4
)

var errBreaksLink = fmt.Errorf("%w (%w)", ErrBreaksLink, ErrOutcomeUnknown)

// suspicion is what is known against one call.
type suspicion struct {
	losses  int           // links that failed with the call unanswered
	strikes int           // trials in a row that went against it
	sentAt  time.Time     // kept after the first loss, and for foreign servers
	life    time.Duration // from its last sending to that link's end
	quiet   time.Duration // to pass before its next trial
	turn    uint64        // of its last trial
}

// probation tells a call that breaks links from one that is caught in a storm. It is guarded by
// Client.mu.
//
// Suspects are resent one at a time, while other calls flow. That the link then fails proves little,
// so each trial has a control: a quiet time before it, doubled each time, with no suspect on trial.
// A strike is a link that outlives the quiet and fails within a quarter of that time once the call
// is sent. A link that fails in the quiet clears everyone. In a storm of any steady rate, the chance
// of maxStrikes in a row is under one in a million.
type probation struct {
	waiting []*pending
	trial   *pending  // the last sent, while it is unanswered and its time is not up
	calm    time.Time // since when no suspect has been on trial
	turns   uint64
	timer   *time.Timer
	retry   func() // runs when next may have a call
}

// next returns the suspect to send now, or nil.
func (b *probation) next() *pending {
	if len(b.waiting) == 0 {
		return nil
	}
	now := time.Now()
	if t := b.trial; t != nil {
		end := t.sentAt.Add(max(minTrial, 2*t.life))
		if b.sleep(end.Sub(now)) {
			return nil
		}
		b.trial, b.calm = nil, end
	}
	p := slices.MinFunc(b.waiting, func(p, q *pending) int {
		return cmp.Or(cmp.Compare(p.quiet, q.quiet), cmp.Compare(p.turn, q.turn))
	})
	if b.sleep(b.calm.Add(p.quiet).Sub(now)) {
		return nil
	}
	return p
}

func (b *probation) sleep(d time.Duration) bool {
	switch {
	case d <= 0:
	case b.timer == nil:
		b.timer = time.AfterFunc(d, b.retry)
	default:
		b.timer.Reset(d)
	}
	return d > 0
}

// begin starts the trial of the call from next.
func (b *probation) begin(p *pending) {
	b.remove(p)
	b.turns++
	b.trial, p.turn = p, b.turns
}

// remove takes out a call that has been sent, answered or abandoned.
func (b *probation) remove(p *pending) {
	if i := slices.Index(b.waiting, p); i >= 0 {
		b.waiting = slices.Delete(b.waiting, i, i+1)
	}
	if b.trial == p {
		b.trial, b.calm = nil, time.Now()
	}
}

// blame notes that a link failed with p unanswered, and reports whether that convicts it.
func (b *probation) blame(p *pending, now time.Time) bool {
	// A failure during another's trial says nothing of p.
	if p.losses++; p.losses == 1 || b.trial != nil && b.trial != p {
		return false
	}
	if p.life = now.Sub(p.sentAt); p.life > maxLife {
		p.suspicion = suspicion{}
	} else if p == b.trial {
		if p.strikes++; p.quiet < 4*p.life || p.quiet == 0 {
			p.strikes = 0
		}
		p.quiet = min(max(minQuiet, 2*p.quiet, 6*p.life), maxQuiet)
	}
	return p.strikes >= maxStrikes
}

// reset follows blame at the end of a link.
func (b *probation) reset() {
	if b.trial == nil {
		for _, p := range b.waiting {
			p.strikes, p.quiet = 0, 0
		}
	}
	if b.timer != nil {
		b.timer.Stop()
	}
	b.waiting, b.trial = nil, nil
}
