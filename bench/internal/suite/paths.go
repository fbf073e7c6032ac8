package suite

import (
	"flag"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/goxprt/xprt/bench/internal/fabric"
	"github.com/goxprt/xprt/bench/internal/stack"
	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs"
)

// maxLinks is the most that rpc.Config.Links takes.
const maxLinks = 16

// pathFlags holds the flags that name real paths.
type pathFlags struct {
	via     []string
	program string
}

func (pf *pathFlags) declare(fs *flag.FlagSet) {
	declare(fs, &pf.via, "via", "", "`list` of real paths to use in place of simulated ones, each the server's IP or IP?source=IP",
		listOf(func(text string) (string, error) { return text, nil }))
	fs.StringVar(&pf.program, "switch", "", "`program` that is run with the index of a path of -via, and silent or up")
}

// check returns the mistake in the flags, for a run whose paths fail or do not.
func (pf *pathFlags) check(scheme string, failing bool) error {
	switch {
	case pf.via == nil && pf.program != "":
		return usagef("-switch needs -via")
	case pf.via == nil:
	case len(pf.via) < 2 || slices.Contains(pf.via, ""):
		return usagef("-via needs two paths or more")
	case scheme == "mem":
		return usagef("mem:// has no real paths; leave out -via")
	case failing && pf.program == "":
		return usagef("-via needs -switch, to silence its paths")
	}
	return nil
}

// newFabric returns the real paths, or else n simulated ones. Those that are to fail are relays where they
// can be, since a relay also holds back hang-ups, and delivers late to a link that was left.
func (pf *pathFlags) newFabric(base verbs.Provider, n int, failing bool) *fabric.Fabric {
	switch {
	case pf.via != nil:
		return fabric.External(pf.via, pf.program)
	case failing && base.Name() == "tcp":
		return fabric.Relays(make([]int, n)...)
	}
	return fabric.Injected(base, n)
}

// statsOf returns a route's entry among paths, which is zero if there is none.
func statsOf(paths []transport.PathStats, route string) transport.PathStats {
	if i := slices.IndexFunc(paths, func(p transport.PathStats) bool { return p.Path == route }); i >= 0 {
		return paths[i]
	}
	return transport.PathStats{}
}

// hasAllLinks reports whether a client has all its links, spread over its routes.
func hasAllLinks(paths []transport.PathStats, routes, links int, standby bool) bool {
	active := 0
	for _, p := range paths {
		active += p.Active
		if p.Silent || routes > 1 && p.Active > (links+routes-1)/routes {
			return false
		}
	}
	stands := slices.ContainsFunc(paths, func(p transport.PathStats) bool {
		return p.Standby && (p.Active == 0 || links >= routes)
	})
	return active == links && (stands || !standby)
}

// awaitLinks waits for the links that clients make in the background.
func (h *harness) awaitLinks(f *fixture) error {
	if f.links == 1 && !h.spec.Standby {
		return nil
	}
	deadline := time.Now().Add(h.patience)
	for _, c := range f.clients {
		client, ok := c.(stack.Multipath)
		for ok && !hasAllLinks(client.Paths(), max(len(f.routes), 1), f.links, h.spec.Standby) {
			if time.Now().After(deadline) {
				return fmt.Errorf("hang: a client lacks links after %v: %+v", h.patience, client.Paths())
			}
			time.Sleep(time.Millisecond)
		}
	}
	return nil
}

// describeLinks returns what sets the clients apart from the default, for a report's heading.
func describeLinks(standby bool, links int) string {
	var text strings.Builder
	if standby {
		text.WriteString(", with standbys")
	}
	if links > 1 {
		fmt.Fprintf(&text, ", %d links for RPC", links)
	}
	return text.String()
}
