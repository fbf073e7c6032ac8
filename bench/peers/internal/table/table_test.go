package table

import (
	"encoding/json"
	"encoding/xml"
	"errors"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/bench/internal/suite"
)

// A script makes benchmarks that give set figures, and notes the order in which they run.
type script struct {
	*runner
	order []string
}

func newScript() *script {
	return &script{runner: &runner{Program: &suite.Program{Err: io.Discard}, workspace: newWorkspace(), withRelease: true}}
}

// benchmark gives one of the values for each round, and fails after the last. On the release it gives half.
func (s *script) benchmark(name string, values ...float64) *benchmark {
	rounds := map[*sourceTree]int{}
	return &benchmark{name, func(t *sourceTree) (figures, error) {
		if rounds[t] == len(values) {
			return nil, errors.New("broken")
		}
		v := values[rounds[t]]
		rounds[t]++
		if t == s.release {
			v /= 2
		} else {
			s.order = append(s.order, name)
		}
		return figures{perSecond: v, nanos: v, cpuTime: 2 * v, tail: 3 * v}, nil
	}}
}

func TestRowsAreJudgedRoundByRound(t *testing.T) {
	s := newScript()
	// The machine drifts ninefold, and xprt keeps within a tenth of twice the best peer.
	ours := s.benchmark("x", 19, 40, 60, 80, 100, 126, 154, 160, 162)
	best := s.benchmark("best", 10, 20, 30, 40, 50, 60, 70, 80, 90)
	slow := s.benchmark("slow, but steady", 9, 9, 9)
	strict := newRow("strict", "strict", perSecond, ours, atLeast(2), best).withoutRelease()
	strict.lessCPU, strict.tail = true, true
	groups := []group{newGroup("g", "here",
		newRow("rate", "rate", perSecond, ours, atLeast(1.5), slow, best),
		newRow("time", "time", nanos, ours, ahead(nanos), best),
		strict,
		newRow("alone", "alone", nanos, ours, figureAtMost(200)).withoutRelease(),
		newRow("broken", "broken", nanos, ours, atMost(99), s.benchmark("late", 1, 1)),
	)}
	s.out = filepath.Join(t.TempDir(), "rounds.txt")
	require.NoError(t, s.measure(groups))
	require.Equal(t, []string{"x", slow.name, "best", "late", "late", "x", "best", slow.name}, s.order[:8])

	rec, err := readRecord(s.out)
	require.NoError(t, err)
	require.Equal(t, s.record, *rec)
	results := rec.results(groups)
	_, rows, _ := strings.Cut(strings.ReplaceAll(fullLayout.markdown(results, "m"), "`", ""), "--- |\n")
	require.Equal(t, []string{
		"| rate | 100 a second | 50.0 (best) | 2.00x [1.90, 2.10] | 200 | 100 |  | 2.00x [2.00, 2.00] over 50.0, CPU 100 | met: at least 1.5x | g/rate |",
		"| time | 100 ns | 50.0 (best) | 2.00x [1.90, 2.10] | 200 | 100 |  | 0.50x [0.50, 0.50] over 50.0, CPU 100 | " +
			"**missed: ahead, 0.9x the release** | g/time |",
		"| strict | 100 a second | 50.0 (best) | 2.00x [1.90, 2.10] | 200 | 100 | 300, 150 |  | " +
			"**missed: less CPU, p99 no worse**; within the noise: at least 2x | g/strict |",
		"| alone | 100 ns [40.0, 160] |  |  | 200 |  |  |  | met: at most 200 | g/alone |",
		"| broken | **late failed to run** |  |  |  |  |  |  |  | g/broken |",
	}, strings.Split(strings.TrimSpace(rows), "\n"))

	for i, want := range []string{`"bar":"at least 1.5x","met":true`, `"bar":"ahead","met":false`} {
		saved, err := json.Marshal(results[i])
		require.NoError(t, err)
		require.Contains(t, string(saved), want)
	}
}

func allGroups() []group {
	w := newWorkspace()
	return append((&device{workspace: w}).groups("guest"), w.hostGroups()...)
}

func TestEveryContenderHasItsOwnLine(t *testing.T) {
	seen := map[string]bool{}
	for _, g := range allGroups() {
		for _, r := range g.rows {
			names := []string{ofToday, ofRelease}
			for _, b := range r.peers {
				names = append(names, b.recordedName())
			}
			for _, name := range names {
				line := r.id + "/of=" + name
				require.False(t, seen[line], line)
				require.NotContains(t, line, " ")
				seen[line] = true
			}
		}
	}
}

func TestPageIsWrittenFromFiles(t *testing.T) {
	dir := t.TempDir()
	write := func(name, only string, value float64) string {
		rec := record{machine: "a machine"}
		for _, g := range pick(allGroups(), regexp.MustCompile(only)) {
			for _, r := range g.rows {
				rec.samples = append(rec.samples, sample{g.where, r.id, ofToday, figures{r.metric: value}})
				for _, p := range r.peers {
					rec.samples = append(rec.samples, sample{g.where, r.id, p.recordedName(), figures{tail: 1, cpuTime: 1, r.metric: 1}})
				}
			}
		}
		require.NoError(t, rec.write(filepath.Join(dir, name)))
		return filepath.Join(dir, name)
	}
	host, guest, again := write("host", "^(tcp|ideal)", 2), write("guest", "^rdma", 2), write("again", "^tcp/dial$", 7)
	page := filepath.Join(dir, "page.md")
	require.NoError(t, os.WriteFile(page, []byte("before\n"+pageBegin+"stale\n"+pageEnd+"after\n"), 0o666))
	run := func(files ...string) (status int, errs string) {
		var text strings.Builder
		p := suite.Program{Extra: []suite.Command{Command()}, Out: io.Discard, Err: &text}
		return p.Main([]string{"table", "-page", page, "-from", strings.Join(files, ",")}), text.String()
	}

	status, errs := run(host)
	require.Equal(t, 1, status)
	require.Contains(t, errs, "rdma/latency/busy")
	status, errs = run(guest, host, again)
	require.Zero(t, status, errs)
	text, err := os.ReadFile(page)
	require.NoError(t, err)
	require.Regexp(t, `(?s)^before\n.*a machine.*\| dial, one request and close \| 7.00 a second .*after\n$`, string(text))
	require.NotContains(t, string(text), "stale")
	require.Equal(t, len(pageRows)-1, strings.Count(string(text), " | 2.00 "))
}

func TestToolsOutput(t *testing.T) {
	const header = " Mtu : 4096[B]\n TX depth : 64\n #bytes #iterations\n"
	require.Equal(t, figures{halfMedian: 80.5, halfMean: 90.25, period: 180.5},
		readPerftest(header+" 64 1000 75.70 256.84 80.50 \t 90.25 \t 4.74 188.92 256.84\n", 64))
	require.Equal(t, figures{bandwidth: 2.097152, perSecond: 31250, period: 30.517578125}, readPerftest(header+" 64 3000 0.00 2.00 \t 0.03125\n", 64))
	require.Nil(t, readPerftest(header+" 64 500 0.00 0.00 0.000000\n", 64), "a clock that failed to calibrate")
	require.Equal(t, figures{halfMean: 2048, bandwidth: 32, period: 2048},
		readRstream("name bytes xfers iters total time Gb/sec usec/xfer\ncustom 64k 100 1 12m 0.41s 0.26 2048.00\n", 64<<10))
	require.Nil(t, readRstream("rconnect: Connection refused\n", 64))
}

func TestPlotShowsEachLibraryAtItsBest(t *testing.T) {
	at := func(size int, ours, shared, pooled float64) Result {
		return Result{ID: sizesID, Size: size, Ours: Measure{Name: "xprt", Median: ours},
			Peers: []Measure{{Name: "grpc", Median: shared}, {Name: "grpc, a connection each", Median: pooled}}}
	}
	picture, err := drawSizes([]Result{{ID: "other"}, at(100, 1e5, 1e4, 2e4), at(10_000, 1e5, 1e4, 1e3)}, "")
	require.NoError(t, err)
	var parsed struct {
		Lines []struct {
			Points string `xml:"points,attr"`
		} `xml:"polyline"`
	}
	require.NoError(t, xml.Unmarshal(picture, &parsed))
	require.Len(t, parsed.Lines, 2)
	// The axis runs from 1 MB/s at 330 to 1,000 at 96.
	require.Equal(t, "64.0,252.0 730.0,96.0 ", parsed.Lines[0].Points)
	require.Equal(t, "64.0,306.5 730.0,174.0 ", parsed.Lines[1].Points)

	_, err = drawSizes(nil, "")
	require.Error(t, err)
}

func TestLibtirpc(t *testing.T) {
	if _, err := os.Stat("/usr/include/tirpc"); err != nil {
		t.Skip("needs libtirpc-dev")
	}
	w := newWorkspace()
	w.dir, w.duration = t.TempDir(), 20*time.Millisecond
	f, err := w.tirpc(300_001, 3).run(nil)
	require.NoError(t, err)
	require.Positive(t, f[perSecond])
	require.Positive(t, f[cpuTime])
	require.Positive(t, f[tail])
}
