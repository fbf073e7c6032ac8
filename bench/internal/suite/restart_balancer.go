package suite

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"sync"
	"time"

	"github.com/goxprt/xprt/bench/internal/check"
	"github.com/goxprt/xprt/bench/internal/stack"
)

var errWrongEcho = errors.New("an echo differs from its request")

// A balancer is a client of a cluster, like gRPC's round_robin. It sends each call to the next server
// that it has a connection to, does not wait for the reply before the next, and repeats none.
type balancer struct {
	*cluster
	id      uint32
	targets []*backend
	next    int
}

// A backend is a balancer's connection to one node.
type backend struct {
	*node

	mu   sync.Mutex
	conn net.Conn // nil while there is none
	// sent counts the calls on conn.
	sent uint64
}

func newBalancer(c *cluster, id uint32) *balancer {
	b := &balancer{cluster: c, id: id, next: int(id)}
	for _, n := range c.nodes {
		target := &backend{node: n}
		b.targets = append(b.targets, target)
		c.backends.Go(func() { b.stayConnected(target) })
	}
	return b
}

// work makes at least one call. Its pace does not depend on what becomes of them.
func (b *balancer) work(ctx context.Context) {
	request := make([]byte, b.spec.Size)
	meanGap := time.Second * time.Duration(b.conns) / time.Duration(b.traffic)
	due := time.Now()
	for made := false; ; made = true {
		due = due.Add(rand.N(2*meanGap + 1))
		going := sleep(ctx, time.Until(due))
		if going || !made {
			b.call(request)
		}
		if !going {
			return
		}
	}
}

func (b *balancer) call(request []byte) {
	b.calls.Inc()
	for range b.targets {
		b.next = (b.next + 1) % len(b.targets)
		if conn, seq := b.targets[b.next].take(); conn != nil {
			check.Fill(request, b.id, seq)
			_, _ = conn.Write(request) // the reader meets any failure too, and counts the call
			return
		}
	}
	b.failed.Inc()
}

// take returns the connection, if there is one, and the number of a call on it.
func (t *backend) take() (net.Conn, uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.sent++
	return t.conn, t.sent - 1
}

// swap puts conn in use, and returns how many calls the last one was given.
func (t *backend) swap(conn net.Conn) (sent uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	sent = t.sent
	t.conn, t.sent = conn, 0
	return sent
}

// stayConnected redials at once, and then at doubling intervals.
func (b *balancer) stayConnected(t *backend) {
	var pause time.Duration
	for sleep(b.connected, pause/2+rand.N(pause/2+1)) {
		if err := b.useConn(t); err != nil {
			b.dialErr.Store(err)
			pause = min(max(2*pause, 10*time.Millisecond), time.Second)
		} else {
			pause = 0
		}
	}
}

// useConn uses one connection until it ends. It returns an error if that never came into use.
func (b *balancer) useConn(t *backend) error {
	client, err := b.stack.Dial(b.connected, t.url, t.spec, nil)
	if err != nil {
		return err
	}
	defer client.Close()
	conn := client.(stack.Stream).Conn()
	defer context.AfterFunc(b.connected, func() { _ = conn.Close() })()

	// This call is a health check: a kernel still completes connections for a server that is about to end.
	want, got := make([]byte, b.spec.Size), make([]byte, b.spec.Size)
	if _, err := client.Call(want, got); err != nil {
		return err
	}
	t.swap(conn)
	b.noteConnected(t.node, client.Counters().Provider)
	answered, err := b.readEchoes(conn, want, got)
	b.failed.Add(t.swap(nil) - answered)
	b.noteEnded(t.node, err)
	return nil
}

func (b *balancer) readEchoes(conn net.Conn, want, got []byte) (answered uint64, err error) {
	for ; ; answered++ {
		if _, err := io.ReadFull(conn, got); err != nil {
			return answered, err
		}
		if check.Fill(want, b.id, answered); !bytes.Equal(got, want) {
			return answered, errWrongEcho
		}
		b.answered.Inc()
	}
}

// sleep reports whether ctx outlasted d.
func sleep(ctx context.Context, d time.Duration) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}
