package sim

import (
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"
)

var (
	seedsFlag  = flag.String("seeds", "", "play this seed, or those from FIRST-LAST, in place of the quick set")
	planFlag   = flag.String("plan", "", "play this plan, as a failure prints it, and trace what happens")
	shrinkFlag = flag.Duration("shrink", 20*time.Second, "how long to spend on shrinking a failure")
	allFlag    = flag.Bool("all", false, "go on after a seed has failed")
)

const (
	quickSeeds = 200
	// tries is how often a single plan is played. A plan fixes all but the order of simultaneous events.
	tries = 20
)

func TestSimulation(t *testing.T) {
	if *planFlag != "" {
		p := &player{t: t, trace: true}
		defer p.stop()
		if failure := p.playUntilFailure(parse(t, *planFlag), tries); failure != nil {
			t.Fatal(failure)
		}
		return
	}
	first, last := seeds(t)
	next := atomic.NewUint64(first)
	var players sync.WaitGroup
	var failed atomic.Bool
	for range min(runtime.NumCPU(), runtime.GOMAXPROCS(0)) {
		players.Go(func() {
			p := &player{t: t}
			defer p.stop()
			for seed := next.Inc() - 1; seed <= last && (*allFlag || !failed.Load()); seed = next.Inc() - 1 {
				n := 1
				if first == last {
					n = tries
				}
				if failure := p.playUntilFailure(Draw(seed), n); failure != nil && (!failed.Swap(true) || *allFlag) {
					t.Error(p.explain(seed, failure))
				}
			}
		})
	}
	players.Wait()
}

// Each plan in testdata/plans once showed a bug, and is named for it.
func TestKeptPlans(t *testing.T) {
	if *seedsFlag != "" || *planFlag != "" {
		t.Skip("a seed or a plan was asked for")
	}
	files, err := filepath.Glob("testdata/plans/*.json")
	require.NoError(t, err)
	require.NotEmpty(t, files)
	p := &player{t: t}
	defer p.stop()
	for _, file := range files {
		text, err := os.ReadFile(file)
		require.NoError(t, err)
		if failure := p.playUntilFailure(parse(t, string(text)), 2); failure != nil {
			t.Errorf("%v\nTo trace it:\n  go test ./internal/sim -plan \"$(cat internal/sim/%s)\"", failure, file)
		}
	}
}

func parse(t *testing.T, text string) (plan Plan) {
	decoder := json.NewDecoder(strings.NewReader(text))
	decoder.DisallowUnknownFields()
	require.NoError(t, decoder.Decode(&plan), "a plan is JSON, as a failure prints it")
	return plan
}

func seeds(t *testing.T) (first, last uint64) {
	switch {
	case *seedsFlag != "":
	case testing.Short():
		return 1, quickSeeds / 5
	default:
		return 1, quickSeeds
	}
	from, to, isRange := strings.Cut(*seedsFlag, "-")
	if !isRange {
		to = from
	}
	first, err1 := strconv.ParseUint(from, 10, 63)
	last, err2 := strconv.ParseUint(to, 10, 63)
	if err1 != nil || err2 != nil || first > last {
		t.Fatalf("-seeds is %q; give a number such as 7, or a range such as 1-1000", *seedsFlag)
	}
	return first, last
}

// playUntilFailure plays a plan up to n times, and returns the first failure.
func (p *player) playUntilFailure(plan Plan, n int) (failure *Failure) {
	for ; n > 0 && failure == nil; n-- {
		failure = p.play(plan)
	}
	return failure
}

// explain shrinks a seed's plan, and says how to see its failure again.
func (p *player) explain(seed uint64, failure *Failure) string {
	deadline := time.Now().Add(*shrinkFlag)
	least := failure
	plan := Shrink(Draw(seed), func(plan Plan) bool {
		if time.Now().After(deadline) {
			return false
		}
		f := p.playUntilFailure(plan, 2)
		if f == nil || f.Check != failure.Check {
			return false
		}
		least = f
		return true
	})
	text := fmt.Sprintf("seed %d: %v\nTo play it again:\n  go test ./internal/sim -seeds %[1]d\n", seed, failure)
	if least != failure {
		text += fmt.Sprintf("In a smaller cluster, %s\n", least.Detail)
	}
	return text + fmt.Sprintf("To trace that:\n  go test ./internal/sim -plan '%v'", plan)
}
