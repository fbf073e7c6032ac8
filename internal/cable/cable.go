// Package cable gives tests a TCP path that can go silent.
package cable

import (
	"context"
	"net"
	"sync"
	"testing"
)

// A Cable forwards connections to one address. While it is silent it holds back what it is given, the end
// of a connection too, and delivers that late.
type Cable struct {
	// URL is what to dial.
	URL string

	mu     sync.Mutex
	mended chan struct{} // nil unless it is silent
}

// New lays a cable to a host and port. The end of the test cuts it.
func New(t testing.TB, to string) *Cable {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	c := &Cable{URL: "tcp://" + ln.Addr().String()}
	life, cut := context.WithCancel(context.Background())
	var carriers sync.WaitGroup
	carriers.Go(func() {
		for {
			front, err := ln.Accept()
			if err != nil {
				return
			}
			back, err := net.Dial("tcp", to)
			if err != nil {
				_ = front.Close()
				continue
			}
			carriers.Go(func() { c.carry(life, front, back) })
			carriers.Go(func() { c.carry(life, back, front) })
		}
	})
	t.Cleanup(func() {
		c.Mend()
		cut()
		_ = ln.Close()
		carriers.Wait()
	})
	return c
}

func (c *Cable) carry(life context.Context, to, from net.Conn) {
	defer to.Close()
	defer context.AfterFunc(life, func() { _ = from.Close() })()
	buf := make([]byte, 64<<10)
	for err := error(nil); err == nil; {
		var n int
		n, err = from.Read(buf)
		c.awaitMend()
		if _, failed := to.Write(buf[:n]); failed != nil {
			_ = from.Close()
		}
	}
}

func (c *Cable) awaitMend() {
	c.mu.Lock()
	mended := c.mended
	c.mu.Unlock()
	if mended != nil {
		<-mended
	}
}

// Silence lasts until Mend.
func (c *Cable) Silence() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.mended == nil {
		c.mended = make(chan struct{})
	}
}

// Mend ends a silence, if there is one.
func (c *Cable) Mend() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.mended != nil {
		close(c.mended)
		c.mended = nil
	}
}
