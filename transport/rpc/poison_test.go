package rpc

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// try follows one unanswered call through links. life gives the life of each, from the quiet time
// that precedes the call on it. It returns the link at which the call is convicted, or 0.
func try(links int, life func(quiet time.Duration) (total time.Duration)) int {
	b := poisonDetector{turns: new(uint64)}
	p := new(pending)
	for n := 1; n <= links; n++ {
		lasts := life(p.quiet)
		if b.waiting = []*pending{p}; lasts > p.quiet {
			b.begin(p)
			if b.blame(p, p.sentAt.Add(lasts-p.quiet)) {
				return n
			}
		}
		b.reset()
	}
	return 0
}

func TestPoisonDetectorTellsCulpritsFromStorms(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for _, d := range []time.Duration{50 * time.Microsecond, 3 * time.Millisecond, 100 * time.Millisecond, 1900 * time.Millisecond} {
		require.Equal(t, suspectAfter+maxStrikes, try(100, func(quiet time.Duration) time.Duration { return quiet + d }), "a culprit that takes %v", d)
		require.Zero(t, try(1000, func(time.Duration) time.Duration { return d }), "a failure every %v", d)
		require.Zero(t, try(20000, func(time.Duration) time.Duration { return time.Duration(random.ExpFloat64() * float64(d)) }),
			"random failures, every %v on average", d)
	}
}

func TestFirstTrialsAreShort(t *testing.T) {
	s := suspicion{losses: suspectAfter, life: 1500 * time.Millisecond}
	require.Equal(t, minTrial, s.trialTime())
	s.losses = 100
	require.Equal(t, 2*s.life, s.trialTime(), "a slow culprit is given its time in the end")
}

func TestRunningCallsAreNeverSuspects(t *testing.T) {
	each(t, devices()[:1], func(t *testing.T, r *rig) {
		const polls = 20
		g := r.gate(echo)
		c := r.start()
		var calls []<-chan error
		for range polls {
			calls = append(calls, start(r.ctx(), c, &Call{Proc: procTest}))
			await(t, g.entered)
		}
		for i := range uint64(2 * suspectAfter) {
			r.faults.KillLinks()
			eventually(t, "the resends", func() bool { return r.server.Stats().Resends >= (i+1)*polls })
			eventually(t, "the acquittals", func() bool {
				c.calls.mu.Lock()
				defer c.calls.mu.Unlock()
				require.Zero(t, c.calls.trials, "no call was put on trial")
				return !slices.ContainsFunc(c.calls.slots, func(s callSlot) bool { return s.call != nil && s.call.losses > 0 })
			})
		}
		g.open()
		for _, done := range calls {
			require.NoError(t, await(t, done))
		}
	})
}
