package suite

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/bench/internal/meter"
	"github.com/goxprt/xprt/bench/internal/stack"
	"github.com/goxprt/xprt/internal/port"
)

// A cluster is several server processes, and clients that each have a connection to every one.
type cluster struct {
	*stormCommand
	stack    stack.Stack
	nodes    []*node
	crashes  int
	replaced uint64 // connections whose server has a successor

	// connected ends when the clients are to close their connections.
	connected    context.Context
	closeClients context.CancelFunc
	backends     sync.WaitGroup

	calls, answered, failed atomic.Uint64
	// dialErr is the latest error of a dial.
	dialErr atomic.Error
	// problem is the first connection failure that the scenario did not cause.
	problem atomic.Error

	mu       sync.Mutex
	notices  meter.Histogram
	provider string
}

// A node is a port, and the servers that have it one after another.
type node struct {
	port port.Reservation
	spec stack.Spec
	url  string
	host *stack.Host // nil between servers

	endedAt atomic.Time // zero while its server is meant to run
	conns   atomic.Int64
}

func newCluster(s *stormCommand, st stack.Stack) *cluster {
	c := &cluster{stormCommand: s, stack: st}
	c.connected, c.closeClients = context.WithCancel(context.Background())
	return c
}

func (c *cluster) play() error {
	for range c.servers {
		if err := c.addNode(); err != nil {
			return err
		}
	}
	clients := make([]*balancer, c.conns)
	for i := range clients {
		clients[i] = newBalancer(c, uint32(i))
	}
	for _, n := range c.nodes {
		if err := c.awaitConns(n, c.conns); err != nil {
			return err
		}
	}

	busy, rest := context.WithCancel(context.Background())
	defer rest()
	var calling sync.WaitGroup
	for _, b := range clients {
		calling.Go(func() { b.work(busy) })
	}
	var err error
	for round := 0; round < c.rounds && err == nil; round++ {
		err = c.scenario.restart(c)
	}
	rest()
	if err != nil {
		c.closeClients()
	}
	defer time.AfterFunc(c.patience, c.closeClients).Stop() // a Write may hang
	calling.Wait()
	if err != nil {
		return err
	}
	return c.await("some calls had no outcome", func() bool { return c.answered.Load()+c.failed.Load() == c.calls.Load() })
}

func (c *cluster) addNode() error {
	host, err := c.spec.Host()
	if err != nil {
		return err
	}
	reserved, err := port.Reserve(host)
	if err != nil {
		return err
	}
	n := &node{port: reserved, spec: c.spec.At(reserved.Number)}
	n.spec.Stack = c.stack.Name
	c.nodes = append(c.nodes, n)
	n.url, err = n.start()
	return err
}

func (n *node) start() (url string, err error) {
	if n.host, err = child(); err != nil {
		return "", err
	}
	return n.host.Start(n.spec)
}

// crash kills a server, and leaves its port closed for the rest of the round.
func (c *cluster) crash() error {
	n := c.nodes[c.crashes%len(c.nodes)]
	c.crashes++
	over := time.Now().Add(c.duration)
	time.Sleep(c.duration / 4)
	if err := c.end(n, (*stack.Host).Kill); err != nil {
		return err
	}
	if err := c.awaitConns(n, 0); err != nil {
		return err
	}
	time.Sleep(time.Until(over))
	return c.replace(n)
}

// roll goes on to the next server once every client is back, as a rollout with health checks would.
func (c *cluster) roll() error {
	for _, n := range c.nodes {
		time.Sleep(c.duration / time.Duration(len(c.nodes)))
		if err := c.end(n, stopGracefully); err != nil {
			return err
		}
		if err := c.replace(n); err != nil {
			return err
		}
	}
	return nil
}

// stopGracefully has the server close its listener and its connections, and exit.
func stopGracefully(h *stack.Host) error {
	_, err := h.Stop()
	return errors.Join(err, h.Close())
}

func (c *cluster) end(n *node, how func(*stack.Host) error) error {
	host := n.host
	n.host = nil
	n.endedAt.Store(time.Now())
	return how(host)
}

// replace starts a successor, and waits until every client has left the old server for it.
func (c *cluster) replace(n *node) error {
	if _, err := n.start(); err != nil {
		return err
	}
	c.replaced += uint64(c.conns)
	if err := c.await("some clients had not noticed the end of "+n.url, c.allNoticed); err != nil {
		return err
	}
	n.endedAt.Store(time.Time{})
	return c.awaitConns(n, c.conns)
}

func (c *cluster) allNoticed() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.notices.Count() >= c.replaced
}

func (c *cluster) awaitConns(n *node, want int) error {
	return c.await(fmt.Sprintf("%s did not have %d clients", n.url, want), func() bool { return n.conns.Load() == int64(want) })
}

// await polls. No figure depends on how soon it returns.
func (c *cluster) await(complaint string, done func() bool) error {
	for deadline := time.Now().Add(c.patience); !done(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			c.dumpGoroutines()
			return errors.Join(fmt.Errorf("hang: %s after %v", complaint, c.patience), c.problem.Load(), c.dialErr.Load())
		}
	}
	return nil
}

func (c *cluster) noteConnected(n *node, provider string) {
	n.conns.Inc()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.provider = provider
}

// noteEnded takes the error that ended a connection to n.
func (c *cluster) noteEnded(n *node, err error) {
	now, endedAt := time.Now(), n.endedAt.Load()
	n.conns.Dec()
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.connected.Err() != nil:
	case !endedAt.IsZero() && !errors.Is(err, errWrongEcho):
		c.notices.Add(now.Sub(endedAt))
	default:
		c.problem.CompareAndSwap(nil, fmt.Errorf("a connection to %s failed: %w", n.url, err))
	}
}

func (c *cluster) close() (err error) {
	c.closeClients()
	c.backends.Wait()
	for _, n := range c.nodes {
		if n.host != nil {
			err = errors.Join(err, n.host.Close())
		}
		err = errors.Join(err, n.port.Close())
	}
	return err
}

// result must be called after close.
func (c *cluster) result() RestartResult {
	r := RestartResult{
		Stack:         c.stack.Name,
		Provider:      c.provider,
		Calls:         c.calls.Load(),
		AnsweredCalls: c.answered.Load(),
		FailedCalls:   c.failed.Load(),
		Notices:       c.notices.Count(),
		NoticeP50:     c.notices.Quantile(0.5),
		NoticeMax:     c.notices.Quantile(1),
	}
	if err := c.problem.Load(); err != nil {
		r.Problems = append(r.Problems, err.Error())
	}
	return r
}
