package link

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestOnlyRepeatedFalseAlarmsAddMuchPatience(t *testing.T) {
	var s sentry
	stalledAt := Now()
	for range 1000 {
		s.noteLateAnswer(stalledAt)
	}
	assert.Equal(t, minLag, s.lag, "one stall of many links")
	for range 100 {
		s.noteLateAnswer(Now())
	}
	assert.Equal(t, maxLag, s.lag, "a peer that stays slow")
}

type hearing struct {
	Watcher
	heard bool
}

func (h *hearing) Heard() { h.heard = true }

func TestALateAnswerOnAFailedLinkIsNoFalseAlarm(t *testing.T) {
	l, watcher := &Link{dom: &Domain{resources: new(Resources)}}, new(hearing)
	l.SetWatcher(watcher)
	l.vigil.ears.Store(earWatcher)
	l.vigil.lateAt.Store(Now())
	l.failed.Store(true)
	l.noteHeard()
	assert.True(t, watcher.heard)
	assert.Zero(t, l.dom.resources.sentry.lag)
}
