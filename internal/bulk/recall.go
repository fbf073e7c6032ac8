package bulk

import (
	"errors"
	"time"

	"github.com/goxprt/xprt/codec"
)

// This file gets keys back from a peer: first by asking, then by revoking them, and last by dropping the link.

var errRecall = errors.New("the peer did not let go of a key in time")

// recall asks for the key back. The peer has the time grace to return it.
func (k *issuedKey) recall(grace time.Duration) {
	k.ch.mu.Lock()
	defer k.ch.unlockAndPost()
	k.recallLocked(grace)
}

func (k *issuedKey) recallLocked(grace time.Duration) {
	first := !k.recalled
	k.recalled = true
	if !k.works() {
		return
	}
	if first && k.state == held {
		k.ch.tellLocked(codec.KeyMessage{Action: codec.KeyRecall, ID: k.id, KeyName: k.name})
	}
	k.afterLocked(grace, (*issuedKey).takeBackLocked)
}

// takeBackLocked ends a key that the peer has kept for too long. A window's key may be given out again, so a peer that
// could still want what this one opens must lose its link. Nobody wants a closed offer.
func (k *issuedKey) takeBackLocked() {
	ch := k.ch
	left := ch.cfg.PeerTimeout - time.Since(ch.pulledAt)
	switch withdrawn := isOffer(k.name.Handle) && ch.offers[k.name.Handle.Serial] != k.export; {
	case isOffer(k.name.Handle) && !withdrawn && left > 0: // its Reads may be queued behind others
		k.afterLocked(left, (*issuedKey).takeBackLocked)
	case !withdrawn:
		ch.link.Fail(errRecall)
	default:
		k.revokeLocked()
		k.afterLocked(RecallGrace, func(k *issuedKey) { k.ch.link.Fail(errRecall) })
	}
}

// afterLocked has overdue run if the key still works after d. It replaces any earlier deadline.
func (k *issuedKey) afterLocked(d time.Duration, overdue func(*issuedKey)) {
	k.deadline, k.overdue = time.Now().Add(d), overdue
	k.ch.setAlarmLocked(k.deadline)
}

// setAlarmLocked has the alarm fire no later than at. One timer serves all keys, since nearly all are returned in time.
func (ch *channel) setAlarmLocked(at time.Time) {
	switch {
	case !ch.alarmAt.IsZero() && !at.Before(ch.alarmAt):
		return
	case ch.alarm == nil:
		ch.alarm = time.AfterFunc(time.Until(at), ch.checkDeadlines)
	default:
		ch.alarm.Reset(time.Until(at))
	}
	ch.alarmAt = at
}

func (ch *channel) checkDeadlines() {
	ch.mu.Lock()
	defer ch.unlockAndPost()
	ch.alarmAt = time.Time{}
	for _, k := range ch.issued {
		switch overdue := k.overdue; {
		case overdue == nil, !k.works():
		case time.Until(k.deadline) > 0:
			ch.setAlarmLocked(k.deadline)
		default:
			k.overdue = nil
			overdue(k)
		}
	}
}
