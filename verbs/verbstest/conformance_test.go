package verbstest_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/verbs/soft"
	"github.com/goxprt/xprt/verbs/verbstest"
)

// The wrappers are providers too, and the suite is a correct user but for one deliberate mistake.
func TestWrappersConform(t *testing.T) {
	stranding := soft.Personality{LatePosts: soft.LateStranded, ReuseQPNums: true}
	for name, c := range map[string]struct {
		device soft.Personality
		delay  time.Duration
	}{
		"Plain":       {stranding, 0},
		"Delayed":     {stranding, 50 * time.Microsecond},
		"NoLateFlush": {soft.Personality{LatePosts: soft.LateLost, RepeatedFlush: true, FlushBeforeReject: true, NoRNR: true}, 0},
	} {
		t.Run(name, func(t *testing.T) {
			faults := verbstest.Inject(soft.NewMem(c.device))
			faults.DelayCompletions(c.delay)
			audit := verbstest.Audit(faults)
			verbstest.Conformance(t, audit, "suite")
			stats := audit.Stats()
			require.Zero(t, stats.Open)
			require.Zero(t, stats.Outstanding)
			if stats.Violations > 0 { // none if -run leaves LocalProtection out
				require.Regexp(t, `^(audit: the buffer of Send 0x0 is not in an open region.*\n?){1,2}$`, audit.Err().Error())
			}
		})
	}
}
