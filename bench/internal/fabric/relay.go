package fabric

import (
	"context"
	"errors"
	"net"
	"strings"
	"sync"
	"time"
)

const (
	// A relay with no limit has small buffers, since it may have thousands.
	smallBuffer = 8 << 10
	largeBuffer = 64 << 10
	// Below slowRate a relay's kernel would take seconds' worth, which on a real path stays with the sender.
	slowRate = 1 << 20
	// burst is how much unused time a limited path can make up for. Sleeps overshoot by about that.
	burst = 4 * time.Millisecond
)

// Relays returns a path for each rate, through TCP relays on this host. A rate is in bytes a second
// each way, for all of a path's links together; 0 means no limit.
func Relays(rates ...int) *Fabric {
	f := new(Fabric)
	for _, rate := range rates {
		r := &relay{out: pacer{rate: rate}, back: pacer{rate: rate}}
		r.life, r.kill = context.WithCancel(context.Background())
		f.paths = append(f.paths, r)
	}
	return f
}

// A relay that is silent holds back bytes and hang-ups alike, and delivers them late.
type relay struct {
	out, back pacer
	running   sync.WaitGroup

	mu        sync.Mutex
	listeners []net.Listener
	life      context.Context // of the connections; it has ended while the path is dead
	kill      context.CancelFunc
	speaks    chan struct{} // not nil while it is silent
}

func (r *relay) route(url string) (string, error) {
	target := strings.TrimPrefix(url, "tcp://")
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return "", err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.listeners = append(r.listeners, ln)
	r.running.Go(func() {
		for {
			front, err := ln.Accept()
			if err != nil {
				return
			}
			r.running.Go(func() { r.serve(front, target) })
		}
	})
	return strings.TrimSuffix(url, target) + ln.Addr().String(), nil
}

func (r *relay) serve(front net.Conn, target string) {
	defer front.Close()
	life := r.pass()
	back, err := new(net.Dialer).DialContext(life, "tcp", target)
	if err != nil {
		return
	}
	hangUp := func() { _, _ = front.Close(), back.Close() }
	defer hangUp()
	defer context.AfterFunc(life, hangUp)()
	var wg sync.WaitGroup
	wg.Go(func() { r.carry(back, front, &r.out) })
	r.carry(front, back, &r.back)
	wg.Wait()
}

func (r *relay) carry(to, from net.Conn, p *pacer) {
	defer to.(*net.TCPConn).CloseWrite() //nolint:errcheck // it may be closed already
	size := smallBuffer
	if p.rate > 0 {
		size = largeBuffer
	}
	if p.rate > 0 && p.rate < slowRate {
		_ = from.(*net.TCPConn).SetReadBuffer(2 * largeBuffer) // a failure only leaves more queued here
	}
	buf := make([]byte, size)
	for {
		n, readErr := from.Read(buf)
		r.pass()
		p.wait(n)
		if readErr != nil {
			return
		}
		// What the other end has sent must still arrive, so a failure here is left for its reader to find.
		_, _ = to.Write(buf[:n])
	}
}

// pass waits out a silence, and returns the life of a connection that is made now.
func (r *relay) pass() context.Context {
	r.mu.Lock()
	speaks, life := r.speaks, r.life
	r.mu.Unlock()
	if speaks != nil {
		<-speaks
	}
	return life
}

func (r *relay) set(s State) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case s == Dead:
		r.kill()
	case r.life.Err() != nil:
		r.life, r.kill = context.WithCancel(context.Background())
	}
	switch {
	case s == Silent && r.speaks == nil:
		r.speaks = make(chan struct{})
	case s != Silent && r.speaks != nil:
		close(r.speaks)
		r.speaks = nil
	}
	return nil
}

func (r *relay) close() error {
	err := r.set(Dead)
	r.mu.Lock()
	for _, ln := range r.listeners {
		err = errors.Join(err, ln.Close())
	}
	r.mu.Unlock()
	r.running.Wait()
	return err
}

// A pacer limits one direction of a path.
type pacer struct {
	rate int

	mu   sync.Mutex
	free time.Time // when all that it was given has crossed
}

func (p *pacer) wait(bytes int) {
	if p.rate == 0 {
		return
	}
	p.mu.Lock()
	if earliest := time.Now().Add(-burst); p.free.Before(earliest) {
		p.free = earliest
	}
	p.free = p.free.Add(time.Duration(bytes) * time.Second / time.Duration(p.rate))
	due := p.free
	p.mu.Unlock()
	time.Sleep(time.Until(due))
}
