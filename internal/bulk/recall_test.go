package bulk

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

func TestEachKeyMeetsItsOwnDeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ch, began := &channel{Endpoint: new(Endpoint)}, time.Now()
		ch.issued = make(map[uint32]*issuedKey)
		met := make(map[uint32]time.Duration)
		after := func(id uint32, d time.Duration) {
			ch.mu.Lock()
			defer ch.mu.Unlock()
			if ch.issued[id] == nil {
				ch.issued[id] = &issuedKey{ch: ch, id: id, state: held}
			}
			ch.issued[id].afterLocked(d, func(k *issuedKey) { met[k.id] += time.Since(began) })
		}
		const late, early, postponed, returned = 1, 2, 3, 4
		after(late, 20*time.Second)
		after(early, 2*time.Second)
		after(postponed, time.Second)
		after(postponed, 5*time.Second)
		after(returned, 3*time.Second)
		ch.mu.Lock()
		ch.issued[returned].state = freeing
		ch.mu.Unlock()

		time.Sleep(time.Minute)
		after(returned, time.Second)
		ch.mu.Lock()
		defer ch.mu.Unlock()
		want := map[uint32]time.Duration{late: 20 * time.Second, early: 2 * time.Second, postponed: 5 * time.Second}
		require.Equal(t, want, met, "the deadlines that were met")
		require.NotZero(t, ch.alarmAt, "the alarm can be set again after it has run out")
		ch.alarm.Stop()
	})
}
