//go:build unix

package differ

import (
	"cmp"
	"fmt"
	"slices"
)

// An Outcome is what became of a call, a handler, a connection or a process.
type Outcome string

// These are the ways in which a call fails.
const (
	HungUp    Outcome = "EOF"
	Reset     Outcome = "ECONNRESET"
	Refused   Outcome = "ECONNREFUSED"
	TimedOut  Outcome = "ETIMEDOUT"
	Cancelled Outcome = "cancelled" // a handler can have this outcome too
)

const (
	answered            Outcome = "answered"
	answeredAfterDial   Outcome = "answered on a new connection"
	answeredBySuccessor Outcome = "answered by the successor"
	whole               Outcome = "whole, and then EOF"
	finished            Outcome = "finished"
	closed              Outcome = "closed"
	expired             Outcome = "closed after the resume window"
	done                Outcome = "done"
)

// An observation is an outcome that a scenario has noted.
type observation struct {
	subject string
	got     Outcome
	onTCP   Outcome // what TCP is known to give, so that the two cannot pass by going wrong alike
}

// A difference is an observation in which xprt is meant to depart from TCP.
type difference struct {
	subject string
	onXprt  Outcome
	reason  string
}

// compare returns what is wrong with the observations of two plays of one scenario.
func compare(onTCP, onXprt []observation, stated []difference, reportedAs map[Outcome]Outcome) (complaints []string) {
	complain := func(format string, args ...any) { complaints = append(complaints, fmt.Sprintf(format, args...)) }
	reported := func(o Outcome) Outcome { return cmp.Or(reportedAs[o], o) }
	for i, o := range onTCP {
		if want := reported(o.onTCP); o.got != want {
			complain("%s: %q on TCP, where the scenario expects %q", o.subject, o.got, want)
			continue
		}
		got := onXprt[i].got
		at := slices.IndexFunc(stated, func(d difference) bool { return d.subject == o.subject })
		switch {
		case at < 0 && got != o.got:
			complain("%s: %q on TCP but %q on xprt, and no difference is stated", o.subject, o.got, got)
		case at >= 0 && got != reported(stated[at].onXprt):
			complain("%s: %q on xprt, not %q as stated (%s)", o.subject, got, reported(stated[at].onXprt), stated[at].reason)
		}
	}
	for _, d := range stated {
		if !slices.ContainsFunc(onTCP, func(o observation) bool { return o.subject == d.subject && o.onTCP != d.onXprt }) {
			complain("%s: a difference is stated where the scenario can show none", d.subject)
		}
	}
	return complaints
}
