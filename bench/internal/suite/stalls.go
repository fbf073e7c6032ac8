package suite

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/goxprt/xprt/bench/internal/fabric"
	"github.com/goxprt/xprt/bench/internal/stack"
	"github.com/goxprt/xprt/transport"
)

// In these scenarios replies stop and no link reports an error. Clients have two paths or more.

// checkPaths returns the mistake in the flags that concern paths, and gives the bed its fabric.
func (s *stormer) checkPaths() error {
	name, sc := s.flags.Lookup("scenario").Value, s.scenario
	if !sc.multipath {
		if s.wiring.via != nil || s.wiring.program != "" {
			return usagef("%s has one path; leave out -via and -switch", name)
		}
		return nil
	}
	base, err := s.spec.Provider()
	switch {
	case err != nil:
		return UsageError(err.Error())
	case sc.silences && slices.ContainsFunc(s.stacks, func(st stack.Stack) bool { return !st.Resumes }):
		return usagef("%s needs clients that can take another path; use -stacks xprt,xprt-rpc", name)
	case sc.pauses && (s.server != "" || s.processes == 1):
		return usagef("%s stops a child process; leave out -server and -processes", name)
	case sc.pauses:
		s.processes = 2
	}
	s.lay = func(st stack.Stack) *fabric.Fabric {
		if !st.Resumes {
			return nil
		}
		return s.wiring.lay(base, 2, sc.silences)
	}
	return s.wiring.check(s.spec.Scheme(), sc.silences)
}

// silence silences the path that most clients use, until all of those have left it and had a reply.
func (c *crowd) silence() time.Time {
	path, users := c.busiest()
	for deadline := time.Now().Add(c.patience); len(users) == 0; path, users = c.busiest() { // all may be between two links
		if time.Now().After(deadline) {
			c.mishap = fmt.Errorf("no client has a link on any of %q", c.fleet.routes)
			return time.Now()
		}
		time.Sleep(time.Millisecond)
	}
	for _, m := range users {
		m.linksBefore.Store(m.statsOf(c.fleet.routes[path]).Links)
	}
	if c.mishap = c.fleet.fabric.Set(path, fabric.Silent); c.mishap != nil {
		return time.Now()
	}
	c.silentRoute.Store(c.fleet.routes[path])
	defer c.silentRoute.Store("")
	at := c.stall(users)
	c.mishap = errors.Join(c.await(), c.fleet.fabric.Set(path, fabric.Up))
	return at
}

// lingerPace is the time between the calls of a client that has yet to notice a silence.
const lingerPace = 20 * time.Millisecond

// lingers reports whether m still has its link on the silent path. With several links, its calls can take
// the others for a while. A later link does not count: a dial under way may slip past an injected silence.
func (c *crowd) lingers(m *member) bool {
	route := c.silentRoute.Load()
	if route == "" {
		return false
	}
	stats := m.statsOf(route)
	return stats.Active > 0 && stats.Links == m.linksBefore.Load()
}

func (m *member) statsOf(route string) transport.PathStats {
	return statsOf(m.Client.(stack.Multipath).Paths(), route)
}

// busiest returns the path on which most clients have an active link, and those clients.
func (c *crowd) busiest() (path int, _ []*member) {
	users := make([][]*member, len(c.fleet.routes))
	for _, m := range c.members {
		paths := m.Client.(stack.Multipath).Paths()
		for i, route := range c.fleet.routes {
			if statsOf(paths, route).Active > 0 {
				users[i] = append(users[i], m)
			}
			if len(users[i]) > len(users[path]) {
				path = i
			}
		}
	}
	return path, users[path]
}

func (c *crowd) pauseServer() time.Time {
	resume, err := c.host.Pause()
	at := c.stall(c.members)
	if err == nil {
		time.Sleep(c.outage - time.Since(at))
		err = resume()
	}
	c.mishap = err
	return time.Now()
}

func (c *crowd) saturate() time.Time {
	done := make(chan error)
	go func() { done <- c.host.Spin(c.duration) }()
	c.stall(c.members)
	c.mishap = <-done
	return time.Now()
}

// stall has each of the members make a call, and counts it as down until the reply.
func (c *crowd) stall(members []*member) time.Time {
	at := time.Now()
	for _, m := range members {
		c.broke(m, at)
	}
	return at
}
