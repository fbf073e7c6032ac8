package suite

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/goxprt/xprt/transport"

	"github.com/goxprt/xprt/bench/internal/fabric"
	"github.com/goxprt/xprt/bench/internal/meter"
	"github.com/goxprt/xprt/bench/internal/stack"
)

// A scenario ends links or server processes, or stalls them.
type scenario struct {
	explain   func(*stormCommand) string
	path      bool // the scenario takes the only path down
	multipath bool // the clients have several paths
	silences  bool // the scenario silences one of those paths
	// pauses says that the scenario stops the server's process.
	pauses bool
	// play breaks links, and returns the time from which the clients could recover.
	play func(*stormRun) time.Time
	// restart plays a round of ending and replacing servers.
	restart func(*cluster) error
}

var scenarios = map[string]scenario{
	"all": {play: (*stormRun).killAll, explain: func(*stormCommand) string { return "all links killed at once" }},
	"random": {play: (*stormRun).killAtRandom, explain: func(s *stormCommand) string {
		return fmt.Sprintf("%d random kills a second for %v", s.kills, s.duration)
	}},
	"flap": {path: true, play: (*stormRun).flap, explain: func(s *stormCommand) string {
		return fmt.Sprintf("the path down and up for %v each, for %v", s.flapGap, s.duration)
	}},
	"outage": {path: true, play: (*stormRun).measureOutage, explain: func(s *stormCommand) string {
		return fmt.Sprintf("an outage of %v", s.outage)
	}},
	"silent": {multipath: true, silences: true, play: (*stormRun).silence, explain: func(*stormCommand) string {
		return "the path in use goes silent"
	}},
	"pause": {multipath: true, pauses: true, play: (*stormRun).pauseServer, explain: func(s *stormCommand) string {
		return fmt.Sprintf("the server paused for %v", s.outage)
	}},
	"saturate": {multipath: true, play: (*stormRun).saturate, explain: func(s *stormCommand) string {
		return fmt.Sprintf("the server's processors kept busy for %v", s.duration)
	}},
	"crash": {restart: (*cluster).crash, explain: func(s *stormCommand) string {
		return fmt.Sprintf("one of %d servers killed", s.servers)
	}},
	"rolling-restart": {restart: (*cluster).roll, explain: func(s *stormCommand) string {
		return fmt.Sprintf("%d servers restarted in turn", s.servers)
	}},
}

func (r *stormRun) killAll() time.Time {
	at := time.Now()
	for _, c := range r.clients {
		c.Break()
		r.markDown(c, at)
	}
	return at
}

func (r *stormRun) killAtRandom() (at time.Time) {
	began, gap := time.Now(), time.Second/time.Duration(r.kills)
	for due := time.Duration(0); due < r.duration; due += gap {
		time.Sleep(due - time.Since(began))
		c := r.clients[rand.N(len(r.clients))]
		at = time.Now()
		c.Break()
		r.markDown(c, at)
	}
	return at
}

func (r *stormRun) flap() time.Time {
	for began := time.Now(); ; time.Sleep(r.flapGap) {
		if up := r.cut(r.flapGap); time.Since(began) >= r.duration {
			return up
		}
	}
}

func (r *stormRun) cut(d time.Duration) time.Time {
	time.Sleep(d - time.Since(r.takeDown()))
	r.path.Up()
	return time.Now()
}

func (r *stormRun) takeDown() time.Time {
	at := time.Now()
	r.path.Down()
	for _, c := range r.clients {
		r.markDown(c, at)
	}
	return at
}

// measureOutage takes the path down for the outage, and measures the CPU time meanwhile.
func (r *stormRun) measureOutage() time.Time {
	start := readCPU()
	at := r.takeDown()
	time.Sleep(r.outage/2 - time.Since(at))
	middle := readCPU()
	time.Sleep(r.outage - time.Since(at))
	end := readCPU()
	r.outages = append(r.outages, OutageCPU{end.percentSince(start), end.percentSince(middle)})
	r.path.Up()
	return time.Now()
}

type cpuReading struct {
	at   time.Time
	used time.Duration
}

func readCPU() cpuReading { return cpuReading{time.Now(), meter.Spent().CPU} }

func (r cpuReading) percentSince(earlier cpuReading) float64 {
	return 100 * float64(r.used-earlier.used) / float64(max(r.at.Sub(earlier.at), 1))
}

// In the scenarios below, replies stop and no link reports an error. Clients have two paths or more.

// silence silences the path that most clients use, until all of those have left it and had a reply.
func (r *stormRun) silence() time.Time {
	path, users := r.busiest()
	for deadline := time.Now().Add(r.patience); len(users) == 0; path, users = r.busiest() { // all may be between two links
		if time.Now().After(deadline) {
			r.scenarioErr = fmt.Errorf("no client has a link on any of %q", r.fixture.routes)
			return time.Now()
		}
		time.Sleep(time.Millisecond)
	}
	for _, c := range users {
		c.linksBefore.Store(c.statsOf(r.fixture.routes[path]).Links)
	}
	if r.scenarioErr = r.fixture.fabric.Set(path, fabric.Silent); r.scenarioErr != nil {
		return time.Now()
	}
	r.silentRoute.Store(r.fixture.routes[path])
	defer r.silentRoute.Store("")
	at := r.stall(users)
	r.scenarioErr = errors.Join(r.await(), r.fixture.fabric.Set(path, fabric.Up))
	return at
}

// silentCallGap is the time between the calls of a client that has yet to notice a silence.
const silentCallGap = 20 * time.Millisecond

// usesSilentPath reports whether c still has its link on the silent path. With several links, its calls can take
// the others for a while. A later link does not count: a dial under way may slip past an injected silence.
func (r *stormRun) usesSilentPath(c *stormClient) bool {
	route := r.silentRoute.Load()
	if route == "" {
		return false
	}
	stats := c.statsOf(route)
	return stats.Active > 0 && stats.Links == c.linksBefore.Load()
}

func (c *stormClient) statsOf(route string) transport.PathStats {
	return statsOf(c.Client.(stack.Multipath).Paths(), route)
}

// busiest returns the path on which most clients have an active link, and those clients.
func (r *stormRun) busiest() (path int, _ []*stormClient) {
	users := make([][]*stormClient, len(r.fixture.routes))
	for _, c := range r.clients {
		paths := c.Client.(stack.Multipath).Paths()
		for i, route := range r.fixture.routes {
			if statsOf(paths, route).Active > 0 {
				users[i] = append(users[i], c)
			}
			if len(users[i]) > len(users[path]) {
				path = i
			}
		}
	}
	return path, users[path]
}

func (r *stormRun) pauseServer() time.Time {
	resume, err := r.host.Pause()
	at := r.stall(r.clients)
	if err == nil {
		time.Sleep(r.outage - time.Since(at))
		err = resume()
	}
	r.scenarioErr = err
	return time.Now()
}

func (r *stormRun) saturate() time.Time {
	done := make(chan error)
	go func() { done <- r.host.Spin(r.duration) }()
	r.stall(r.clients)
	r.scenarioErr = <-done
	return time.Now()
}

// stall has each of the clients make a call, and counts it as down until the reply.
func (r *stormRun) stall(clients []*stormClient) time.Time {
	at := time.Now()
	for _, c := range clients {
		r.markDown(c, at)
	}
	return at
}
