package suite

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/goxprt/xprt/bench/internal/fabric"
	"github.com/goxprt/xprt/bench/internal/stack"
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

// silence silences the path that most clients use, until all of those have had a reply.
func (c *crowd) silence() time.Time {
	path, users := c.busiest()
	for deadline := time.Now().Add(c.patience); len(users) == 0; path, users = c.busiest() { // all may be between two links
		if time.Now().After(deadline) {
			c.mishap = fmt.Errorf("no client has a link on any of %q", c.fleet.routes)
			return time.Now()
		}
		time.Sleep(time.Millisecond)
	}
	if c.mishap = c.fleet.fabric.Set(path, fabric.Silent); c.mishap != nil {
		return time.Now()
	}
	at := c.stall(users)
	c.mishap = errors.Join(c.await(), c.fleet.fabric.Set(path, fabric.Up))
	return at
}

// busiest returns the path on which most clients have an active link, and those clients.
func (c *crowd) busiest() (path int, _ []*member) {
	users := make([][]*member, len(c.fleet.routes))
	for _, m := range c.members {
		paths := m.Client.(stack.Multipath).Paths()
		for i, route := range c.fleet.routes {
			if activeOn(paths, route) > 0 {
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
