package suite

import (
	"bytes"
	"encoding/json"
	"encoding/xml"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/bench/internal/stack"
)

// TestMain lets the test binary stand in for bench as its own child.
func TestMain(m *testing.M) {
	if len(os.Args) > 1 && (os.Args[1] == "server" || os.Args[1] == "ideal") {
		p := Program{Stacks: stack.Builtin(), Out: os.Stdout, Err: os.Stderr}
		os.Exit(p.Main(os.Args[1:]))
	}
	os.Exit(m.Run())
}

func execute(line string, extra ...stack.Stack) (status int, out, errs string) {
	var o, e bytes.Buffer
	p := Program{Stacks: append(stack.Builtin(), extra...), Out: &o, Err: &e}
	status = p.Main(strings.Fields(line))
	return status, o.String(), e.String()
}

func report[R any](t *testing.T, line string) (r R) {
	t.Helper()
	status, out, errs := execute(line + " -json")
	require.Zero(t, status, errs)
	require.NoError(t, json.Unmarshal([]byte(out), &r))
	return r
}

func TestSweeps(t *testing.T) {
	for _, command := range []string{"latency", "throughput -cgo", "rpc", "rpc -keep -shape results", "rpc -pool -shape arguments", "dial"} {
		for _, where := range []string{"-addr mem://sweep", "-processes 2"} {
			t.Run(command+" "+where, func(t *testing.T) {
				r := report[SweepReport](t, command+" -size 63,64,64k -concurrency 3 -rounds 1 -duration 2ms "+where)
				require.Len(t, r.Points, 6)
				for _, p := range r.Points {
					require.Positive(t, p.PerSecond)
					require.LessOrEqual(t, p.P50, p.Max)
					require.NotEmpty(t, p.Histogram)
				}
				require.Contains(t, r.Conditions.Addr, r.Points[0].Provider+"://")
			})
		}
	}
}

func TestReadAt(t *testing.T) {
	for _, where := range []string{"-addr mem://readat", "-processes 2"} {
		r := report[SweepReport](t, "readat -size 63,1M -concurrency 3 -rounds 1 -duration 2ms "+where)
		require.Len(t, r.Points, 2)
		require.Positive(t, r.Points[1].PerSecond)
	}
}

func TestExports(t *testing.T) {
	r := report[ExportsReport](t, "exports -exports 50 -duration 2ms")
	require.Positive(t, min(r.Cycle.Nanos, r.Again.Nanos, r.InTurn.Nanos))
}

func TestTLS(t *testing.T) {
	r := report[SweepReport](t, "rpc -tls -stacks xprt-rpc -size 64,64k -concurrency 2 -rounds 1 -duration 2ms -processes 2")
	require.True(t, r.TLS)
	require.Positive(t, r.Points[1].PerSecond)
}

func TestServerOnAnotherHost(t *testing.T) {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer stack.Accept(ln, func(c net.Conn) { stack.Serve(c, stack.Builtin()) }).Close()
	r := report[SweepReport](t, "latency -size 64 -concurrency 1 -rounds 1 -duration 2ms -server "+ln.Addr().String())
	require.Equal(t, "server at "+ln.Addr().String(), r.Conditions.Layout)
	require.Positive(t, r.Points[0].PerSecond)
}

func TestScenarios(t *testing.T) {
	for name, scenario := range scenarios {
		if scenario.play == nil || scenario.multipath {
			continue
		}
		t.Run(name, func(t *testing.T) {
			svg := filepath.Join(t.TempDir(), "curve.svg")
			r := report[StormReport](t, "storm -conns 10 -stacks xprt,xprt-rpc,tcp -duration 30ms -flap 10ms -outage 30ms -scenario "+name+" -svg "+svg)
			require.Len(t, r.Storms, 3)
			for _, s := range r.Storms {
				require.Positive(t, s.Breaks)
				require.Positive(t, s.Counters.Reconnects)
				require.GreaterOrEqual(t, s.Counters.DialAttempts, s.Counters.Reconnects)
				require.Equal(t, s.Requests.Good, s.Replies.Good)
				require.Equal(t, 10, s.Curve[len(s.Curve)-1].Working)
				for _, p := range s.Curve {
					require.True(t, 0 <= p.Working && p.Working <= 10, "%+v", p)
				}
				require.Equal(t, name == "outage", s.OutageCPU != nil)
				if name == "all" || name == "outage" {
					require.EqualValues(t, 10, s.Breaks)
					require.GreaterOrEqual(t, s.Counters.Reconnects, uint64(10))
				}
			}
			picture, err := os.ReadFile(svg)
			require.NoError(t, err)
			var parsed struct {
				Texts []string `xml:"text"`
			}
			require.NoError(t, xml.Unmarshal(picture, &parsed))
			require.Contains(t, parsed.Texts, "xprt-rpc on tcp")
		})
	}
}

func TestRestarts(t *testing.T) {
	t.Setenv("GORACE", "atexit_sleep_ms=0") // otherwise each server takes a second to exit
	const clients = 4
	for name, ended := range map[string]uint64{"crash": 1, "rolling-restart": 2} {
		t.Run(name, func(t *testing.T) {
			r := report[RestartReport](t, "storm -stacks xprt,tcp -conns 4 -servers 2 -duration 40ms -scenario "+name)
			require.Len(t, r.Storms, 2)
			for _, s := range r.Storms {
				require.Equal(t, clients*ended, s.Notices)
				require.Positive(t, s.NoticeP50)
				require.LessOrEqual(t, s.NoticeP50, s.NoticeMax)
				require.GreaterOrEqual(t, s.Calls, uint64(clients))
				require.Equal(t, s.Calls, s.AnsweredCalls+s.FailedCalls)
			}
		})
	}
}

func TestIdle(t *testing.T) {
	r := report[IdleReport](t, "idle -conns 20 -rest 0s -duration 1ms")
	require.Equal(t, "two processes", r.Conditions.Layout)
	require.Len(t, r.Points, 2)
	require.True(t, r.Points[1].OnceBusy)
	require.Positive(t, r.Points[0].Registered)
}

func TestSoak(t *testing.T) {
	r := report[SoakReport](t, "soak -reconnects 200 -conns 2 -personality stranding,tiny")
	require.Len(t, r.Runs, 3) // tiny has no SRQ
	for _, run := range r.Runs {
		require.GreaterOrEqual(t, run.Counters.Reconnects, uint64(67))
		require.Positive(t, run.Verified)
		require.Positive(t, run.WorkRequests)
	}
}

func TestTextReports(t *testing.T) {
	for line, want := range map[string]string{
		"latency -size 64 -concurrency 1 -rounds 1 -duration 1ms":             "\nBenchmarkLatency/size=64/callers=1/stack=tcp ",
		"storm -conns 3 -addr mem://text":                                     "break to first reply",
		"idle -conns 3 -addr mem://text -rest 0s -duration 1ms":               "heap-B/Conn",
		"soak -reconnects 10 -personality default -sharing never ":            "reconnects in",
		"storm -conns 3 -scenario outage -outage 1ms":                         "% of a core in the outage",
		"storm -conns 3 -scenario crash -servers 2 -duration 1ms -stacks tcp": "time to notice",
		"storm -h": "-scenario",
		"help":     "throughput",
	} {
		status, out, errs := execute(line)
		require.Zero(t, status, errs)
		require.Contains(t, out, want)
	}
}

func TestMistakes(t *testing.T) {
	for line, want := range map[string]string{
		"":                                       "usage:",
		"speed":                                  `no command "speed"`,
		"latency now":                            `unexpected argument "now"`,
		"latency -addr tcp://127.0.0.1:7x":       "invalid port",
		"latency -server rdma://a:1":             "on TCP",
		"latency -size 1x":                       "not a size",
		"latency -size 0":                        "want a size from 1 B to 16 MiB",
		"latency -rounds 0":                      "from 1 to 1000",
		"latency -duration 5":                    "want a duration",
		"latency -stacks netrpc":                 "want one of tcp, xprt",
		"latency -addr mem://a -processes 2":     "within one process",
		"rpc -server a:1 -processes 2":           "not both",
		"storm -scenario hail":                   "want one of all, crash, flap, outage, pause, random, rolling-restart, saturate, silent",
		"storm -scenario crash -addr mem://a":    "within one process",
		"storm -scenario crash -addr nowhere":    "missing port",
		"storm -scenario crash -server a:1":      "leave out -server",
		"storm -scenario crash -processes 1":     "leave out -server and -processes",
		"storm -scenario crash -stacks netrpc":   "byte streams",
		"storm -scenario crash -svg a.svg":       "no curve",
		"storm -scenario crash -traffic 0":       "needs -traffic",
		"soak -addr 127.0.0.1:0":                 "must start with",
		"soak -personality tiny -sharing always": "no SRQ",
		"storm -scenario silent -stacks tcp":     "take another path",
		"storm -scenario silent -via a,b":        "needs -switch",
		"storm -scenario silent -via a":          "two paths or more",
		"storm -scenario pause -processes 1":     "stops a child process",
		"storm -via a,b":                         "has one path",
		"rpc -rates 1M -addr mem://a":            "must start with tcp://",
		"exports -exports 1000000":               "larger -buffer",
		"rpc -tls":                               "netrpc has no TLS",
		"ideal -cases real":                      "want one of",
		"soak -links 2":                          "need -moves",
		"soak -moves 1 -reconnects 1":            "not both",
		"server":                                 "-listen is needed",
	} {
		status, out, errs := execute(line)
		require.Equal(t, 2, status, line)
		require.Empty(t, out)
		require.Contains(t, errs, want)
	}
}
