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
	for name, delay := range map[string]time.Duration{"Plain": 0, "Delayed": 50 * time.Microsecond} {
		t.Run(name, func(t *testing.T) {
			faults := verbstest.Inject(soft.NewMem(soft.Personality{LatePosts: soft.LateStranded, ReuseQPNums: true}))
			faults.DelayCompletions(delay)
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
