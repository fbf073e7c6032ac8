package suite

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/goxprt/xprt/bench/internal/meter"
	"github.com/goxprt/xprt/bench/internal/stack"
)

// A RestartReport is the result of a storm in which server processes end.
type RestartReport struct {
	Conditions Conditions `json:"conditions"`
	Scenario   string     `json:"scenario"`
	// Conns is the number of connections to each server.
	Conns   int             `json:"conns"`
	Servers int             `json:"servers"`
	Storms  []RestartResult `json:"storms"`
}

// A RestartResult holds one stack's figures from a storm in which server processes end.
type RestartResult struct {
	Stack         string `json:"stack"`
	Provider      string `json:"provider"`
	Calls         uint64 `json:"calls"`
	AnsweredCalls uint64 `json:"answered_calls"`
	FailedCalls   uint64 `json:"failed_calls"`

	// These times run from the kill, or the request to stop, until a client's Read fails.
	Notices   uint64        `json:"notices"`
	NoticeP50 time.Duration `json:"notice_p50_ns"`
	NoticeMax time.Duration `json:"notice_max_ns"`

	Problems []string `json:"problems"`
}

func (s *stormCommand) runRestarts() error {
	name := s.flags.Lookup("scenario").Value
	_, hostErr := s.spec.Host()
	switch {
	case s.spec.Scheme() == "mem":
		return usagef("%s ends server processes, and mem:// connects within one process; use tcp:// or rdma://", name)
	case hostErr != nil:
		return usagef("-addr: %v", hostErr)
	case s.server != "" || s.processes != 0:
		return usagef("%s starts its own servers, as many as -servers says; leave out -server and -processes", name)
	case slices.ContainsFunc(s.stacks, func(st stack.Stack) bool { return st.RPC }):
		return usagef("%s has its own client, which runs on byte streams; use -stacks xprt,tcp", name)
	case s.svg != "":
		return usagef("%s draws no curve; leave out -svg", name)
	case s.traffic == 0:
		return usagef("%s counts failed calls, so it needs -traffic above 0", name)
	}
	return s.run(s.measureRestarts)
}

func (s *stormCommand) measureRestarts() error {
	s.spec.Service, s.spec.Reply = stack.Echo, s.spec.Size
	report := RestartReport{Conditions: s.conditions(), Scenario: s.scenario.explain(s), Conns: s.conns, Servers: s.servers}
	report.Conditions.Layout = "a process for each server"
	problems, err := s.eachStack(func(st stack.Stack) ([]string, error) {
		result, err := s.restarts(st)
		report.Storms = append(report.Storms, result)
		return result.Problems, err
	})
	if err != nil {
		return err
	}
	if s.json {
		problems = append(problems, WriteJSON(s.Out, report))
	} else {
		s.printRestarts(report)
	}
	return errors.Join(problems...)
}

func (s *stormCommand) restarts(st stack.Stack) (RestartResult, error) {
	c := newCluster(s, st)
	defer c.closeClients()
	_, _, leaks, err := s.leaksOf(st, func() error { return errors.Join(c.play(), c.close()) })
	r := c.result()
	r.Problems = append(r.Problems, leaks...)
	return r, err
}

func (s *stormCommand) printRestarts(r RestartReport) {
	fmt.Fprintf(s.Out, "storm: %s clients, %s\n%v\n\n", meter.Count(r.Conns), r.Scenario, r.Conditions)
	rows := [][]string{{"", "calls", "failed", "connections ended", "time to notice, p50", "max"}}
	for _, t := range r.Storms {
		rows = append(rows, []string{
			label(t.Stack, t.Provider), meter.Count(t.Calls), meter.Count(t.FailedCalls),
			meter.Count(t.Notices), meter.Time(t.NoticeP50), meter.Time(t.NoticeMax),
		})
	}
	s.table(rows)
	fmt.Fprintln(s.Out)
	for _, t := range r.Storms {
		s.benchmark(s.benchmarkName(t.Stack), t.Calls, figure{float64(t.FailedCalls), "failed-calls"}, figure{float64(t.NoticeP50), "p50-notice-ns"})
	}
}
