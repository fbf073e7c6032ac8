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
	sentAt  time.Time     // kept after the first loss
	life    time.Duration // from its last sending to that link's end
	quiet   time.Duration // to pass before its next trial
	turn    uint64        // of its last trial
}

// trialTime returns how long other suspects wait after this one is sent.
func (s *suspicion) trialTime() time.Duration {
	allowed := minTrial << min(max(s.losses-suspectAfter, 0), 10)
	return max(minTrial, min(2*s.life, allowed))
}

// A poisonDetector tells a call that breaks links from one that is caught in a storm. Each lane has
// one, guarded by the dispatcher's mu.
//
// Suspects are resent one at a time, while other calls flow. That the link then fails proves little,
// so each trial has a control: a quiet time before it, doubled each time, with no suspect on trial.
// A strike is a link that outlives the quiet and fails within a quarter of that time once the call
// is sent. A link that fails in the quiet clears everyone. In a storm of any steady rate, the chance
// of maxStrikes in a row is under one in a million.
//
// Slow calls lose many links through no fault of theirs. An xprt server acquits them at each resend,
// so they never become suspects. For other servers, trials start short and grow with the losses.
type poisonDetector struct {
	waiting []*pending
	trial   *pending  // the last sent, while it is unanswered and its time is not up
	calm    time.Time // since when no suspect has been on trial
	turns   *uint64   // trials so far, on all the dispatcher's lanes
	timer   *time.Timer
	retry   func() // runs when next may have a call
}

// next returns the suspect to send now, or nil.
func (d *poisonDetector) next() *pending {
	if len(d.waiting) == 0 {
		return nil
	}
	now := time.Now()
	if t := d.trial; t != nil {
		end := t.sentAt.Add(t.trialTime())
		if d.sleep(end.Sub(now)) {
			return nil
		}
		d.trial, d.calm = nil, end
	}
	p := slices.MinFunc(d.waiting, func(p, q *pending) int {
		return cmp.Or(cmp.Compare(p.quiet, q.quiet), cmp.Compare(p.turn, q.turn))
	})
	if d.sleep(d.calm.Add(p.quiet).Sub(now)) {
		return nil
	}
	return p
}

func (d *poisonDetector) sleep(wait time.Duration) bool {
	switch {
	case wait <= 0:
	case d.timer == nil:
		d.timer = time.AfterFunc(wait, d.retry)
	default:
		d.timer.Reset(wait)
	}
	return wait > 0
}

// begin starts the trial of the call from next.
func (d *poisonDetector) begin(p *pending) {
	d.remove(p)
	*d.turns++
	d.trial, p.turn = p, *d.turns
}

// remove takes out a call that has been sent, answered or abandoned.
func (d *poisonDetector) remove(p *pending) {
	if i := slices.Index(d.waiting, p); i >= 0 {
		d.waiting = slices.Delete(d.waiting, i, i+1)
	}
	if d.trial == p {
		d.trial, d.calm = nil, time.Now()
	}
}

// acquit clears a call that the server is running: it has crossed the link, and has no reply that could
// have broken one.
func (d *poisonDetector) acquit(p *pending) {
	d.remove(p)
	p.suspicion = suspicion{}
}

// blame notes that a link failed with p unanswered, and reports whether that convicts it.
func (d *poisonDetector) blame(p *pending, now time.Time) bool {
	// A failure during another's trial says nothing of p.
	p.losses++
	if p.losses == 1 || d.trial != nil && d.trial != p {
		return false
	}
	p.life = now.Sub(p.sentAt)
	if p.life > maxLife {
		p.suspicion = suspicion{}
	} else if p == d.trial {
		p.strikes++
		if p.quiet < 4*p.life || p.quiet == 0 {
			p.strikes = 0
		}
		p.quiet = min(max(minQuiet, 2*p.quiet, 6*p.life), maxQuiet)
	}
	return p.strikes >= maxStrikes
}

// reset follows blame at the end of a link.
func (d *poisonDetector) reset() {
	if d.trial == nil {
		for _, p := range d.waiting {
			p.strikes, p.quiet = 0, 0
		}
	}
	if d.timer != nil {
		d.timer.Stop()
	}
	d.waiting, d.trial = nil, nil
}
