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

// wiring holds the flags that name real paths.
type wiring struct {
	via     []string
	program string
}

func (w *wiring) declare(fs *flag.FlagSet) {
	declare(fs, &w.via, "via", "", "`list` of real paths to use in place of simulated ones, each the server's IP or IP?source=IP",
		listOf(func(text string) (string, error) { return text, nil }))
	fs.StringVar(&w.program, "switch", "", "`program` that is run with the index of a path of -via, and silent or up")
}

// check returns the mistake in the flags, for a run whose paths fail or do not.
func (w *wiring) check(scheme string, failing bool) error {
	switch {
	case w.via == nil && w.program != "":
		return usagef("-switch needs -via")
	case w.via == nil:
	case len(w.via) < 2 || slices.Contains(w.via, ""):
		return usagef("-via needs two paths or more")
	case scheme == "mem":
		return usagef("mem:// has no real paths; leave out -via")
	case failing && w.program == "":
		return usagef("-via needs -switch, to silence its paths")
	}
	return nil
}

// lay returns the real paths, or else n simulated ones. Those that are to fail are relays where they
// can be, since a relay also holds back hang-ups, and delivers late to a link that was left.
func (w *wiring) lay(base verbs.Provider, n int, failing bool) *fabric.Fabric {
	switch {
	case w.via != nil:
		return fabric.External(w.via, w.program)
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

// settled reports whether a client has all its links, spread over its routes.
func settled(paths []transport.PathStats, routes, links int, standby bool) bool {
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
func (b *bed) awaitLinks(f *fleet) error {
	if f.links == 1 && !b.spec.Standby {
		return nil
	}
	deadline := time.Now().Add(b.patience)
	for _, c := range f.clients {
		client, ok := c.(stack.Multipath)
		for ok && !settled(client.Paths(), max(len(f.routes), 1), f.links, b.spec.Standby) {
			if time.Now().After(deadline) {
				return fmt.Errorf("hang: a client lacks links after %v: %+v", b.patience, client.Paths())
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
