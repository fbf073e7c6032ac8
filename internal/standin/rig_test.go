//go:build linux && cgo

package standin_test

import (
	"context"
	"flag"
	"log"
	"math/rand/v2"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/internal/standin"
	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/ibv"
)

const (
	// The addresses are only labels for the stand-in.
	host, host6 = "198.51.100.1", "2001:db8::1"

	waitLimit = 10 * time.Second // only a failing test waits this long
)

var (
	libraryDir string
	library    = sync.OnceValues(func() (standin.Library, error) { return standin.Build(libraryDir) })
)

func TestMain(m *testing.M) {
	var err error
	if libraryDir, err = os.MkdirTemp("", "standin"); err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(libraryDir)
	m.Run()
}

// onStandin runs the body of a top-level test in a child process, since a process loads its
// libraries once. The child leaves out the subtests that match skip.
func onStandin(t *testing.T, profile standin.Profile, dma standin.DMA, skip string, body func()) {
	if standin.Running() {
		body()
		return
	}
	t.Parallel()
	lib, err := library()
	require.NoError(t, err)
	_, subtests, _ := strings.Cut(flag.Lookup("test.run").Value.String(), "/")
	cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.v", "-test.timeout="+(9*waitLimit).String(),
		"-test.run=^"+t.Name()+"$/"+subtests, "-test.skip="+skip)
	cmd.Env = append(os.Environ(), lib.Env(profile, dma)...)
	out, err := cmd.CombinedOutput()
	var report strings.Builder
	for line := range strings.Lines(string(out)) {
		if !strings.HasPrefix(line, "=== RUN") && (err == nil || !strings.Contains(line, "--- PASS")) {
			report.WriteString(line)
		}
	}
	t.Log("\n" + report.String())
	require.NoError(t, err)
	require.Contains(t, string(out), "--- PASS: "+t.Name()+" ")
}

// leakless runs a subtest that must leave none of the stand-in's objects behind.
func leakless(t *testing.T, name string, test func(*testing.T)) {
	t.Run(name, func(t *testing.T) {
		t.Cleanup(func() {
			if t.Failed() {
				return
			}
			// Drains go on after Close has returned.
			assert.EventuallyWithT(t, func(c *assert.CollectT) {
				assert.Equal(c, map[string]int{}, standin.Live(), "a drain has not ended, or objects have leaked")
			}, waitLimit, time.Millisecond)
		})
		test(t)
	})
}

// withSource names the source address of each dial, so that the host's routing table is never asked.
type withSource struct{ verbs.Provider }

func (p withSource) Resolve(ctx context.Context, addr string, opt verbs.PathOptions) (verbs.Endpoint, error) {
	if dst, err := netip.ParseAddrPort(addr); err == nil {
		opt.Source = dst.Addr()
	}
	return p.Provider.Resolve(ctx, addr, opt)
}

var provider = withSource{ibv.Provider()}

// config never lets a drain give up, so one that would hit its time limit fails the test as a leak.
func config() *transport.Config {
	return &transport.Config{Source: netip.MustParseAddr(host), DrainTimeout: time.Hour}
}

func limitedContext(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), waitLimit)
	t.Cleanup(cancel)
	return ctx
}

// noise fills b with bytes that depend on seed.
func noise(b []byte, seed int) []byte {
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8)}).Read(b)
	return b
}
