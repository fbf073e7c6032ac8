package link

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"

	"github.com/goxprt/xprt/verbs/soft"
)

const testFloor = 4 * time.Millisecond

// A creditor is the part of a Handler that is owed an answer until it is paid.
type creditor struct {
	silences, heard atomic.Int32
	paid            atomic.Bool
	timeout         atomic.Duration
}

func (c *creditor) Awaits() bool { return !c.paid.Load() }
func (c *creditor) Heard()       { c.heard.Inc() }

func (c *creditor) Silent(timeout time.Duration) {
	c.silences.Inc()
	c.timeout.Store(timeout)
}

// watching runs a test whose speak has the peer of a watched link send one message after a pause.
func watching(t *testing.T, test func(c *creditor, speak func(after time.Duration))) {
	bubble(t, soft.Personality{}, testConfig(ShareNever), func(b *fixture) {
		near, far := b.connect()
		near.WatchSilence(testFloor)
		test(&near.creditor, func(after time.Duration) {
			time.Sleep(after)
			far.tell(near, "here")
			near.Note(Sent)
		})
		near.WatchSilence(0)
		time.Sleep(time.Second) // for the monitor's last check
	})
}

func TestTheTimeoutFollowsTheLoad(t *testing.T) {
	for _, gap := range []time.Duration{20 * time.Millisecond, 600 * time.Millisecond} {
		watching(t, func(c *creditor, speak func(time.Duration)) {
			for range 10 {
				speak(gap)
			}
			learning := c.silences.Load()
			require.Positive(t, learning)
			require.Equal(t, learning, c.heard.Load())
			for range 20 {
				speak(gap)
			}
			assert.Equal(t, learning, c.silences.Load(), "the time-out has not grown to gaps of %v", gap)

			c.paid.Store(true)
			speak(0)
			time.Sleep(10*time.Second + 20*gap)
			c.paid.Store(false)
			speak(0)
			time.Sleep(2 * gap)
			assert.Equal(t, testFloor, c.timeout.Load().Truncate(time.Millisecond), "the time-out has outlasted the load")
		})
	}
}

func TestAPauseAddsLittleToTheTimeout(t *testing.T) {
	watching(t, func(c *creditor, speak func(time.Duration)) {
		speak(100 * time.Millisecond)
		time.Sleep(5 * testFloor)
		assert.EqualValues(t, 2, c.silences.Load())
		assert.Less(t, c.timeout.Load(), 3*testFloor)
	})
}

func TestReadsKeepBothEndsAlive(t *testing.T) {
	cfg := testConfig(ShareNever)
	cfg.KeepAlive, cfg.PeerTimeout = 2*time.Second, 5*time.Second
	bubble(t, soft.Personality{}, cfg, func(b *fixture) {
		near, _ := b.connect()
		near.EnableKeepalive()
		time.Sleep(cfg.tick() / 2)
		for range 20 {
			near.dom.eachLink((*Link).NoteRead)
			time.Sleep(cfg.tick())
		}
		synctest.Wait()
		require.NoError(b, near.Err())
		require.EqualValues(b, 20, near.probes.Load(), "the peer was told nothing of the Reads")
	})
}
