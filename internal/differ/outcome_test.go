//go:build unix

package differ

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestCompare(t *testing.T) {
	stated := []difference{{theCall, Reset, "a reason"}}
	reportedAs := map[Outcome]Outcome{HungUp: "broken", Reset: "broken"}
	for name, c := range map[string]struct {
		tcp, xprt  Outcome
		stated     []difference
		reportedAs map[Outcome]Outcome
		complaint  string
	}{
		"alike":             {tcp: HungUp, xprt: HungUp},
		"as stated":         {tcp: HungUp, xprt: Reset, stated: stated},
		"blurred":           {tcp: "broken", xprt: "broken", stated: stated, reportedAs: reportedAs},
		"unstated":          {tcp: HungUp, xprt: Reset, complaint: "no difference is stated"},
		"disappeared":       {tcp: HungUp, xprt: HungUp, stated: stated, complaint: "as stated (a reason)"},
		"changed":           {tcp: HungUp, xprt: TimedOut, stated: stated, complaint: "as stated (a reason)"},
		"wrong alike":       {tcp: Refused, xprt: Refused, complaint: "the scenario expects"},
		"of another matter": {tcp: HungUp, xprt: HungUp, stated: []difference{{theHandler, finished, ""}}, complaint: "can show none"},
	} {
		t.Run(name, func(t *testing.T) {
			complaints := compare([]observation{{theCall, c.tcp, HungUp}}, []observation{{theCall, c.xprt, HungUp}}, c.stated, c.reportedAs)
			if c.complaint == "" {
				require.Empty(t, complaints)
				return
			}
			require.Len(t, complaints, 1)
			require.Contains(t, complaints[0], c.complaint)
		})
	}
}
