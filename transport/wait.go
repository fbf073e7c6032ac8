package transport

import (
	"container/list"
	"context"
	"net"
	"os"
	"time"

	"github.com/goxprt/xprt/internal/link"
)

// turns makes the readers of a Conn, or its writers, go one at a time, and holds their deadline. All but the signal is
// guarded by Conn.mu.
type turns struct {
	signal   link.Signal // wakes the caller whose turn it is
	busy     bool
	line     list.List // of chan struct{}: the callers that wait for their turn
	expired  bool
	deadline time.Time // on the monotonic clock
	timer    *time.Timer
}

func (s *turns) stop() {
	if s.timer != nil {
		s.timer.Stop()
	}
}

// callNext wakes the first in line. Waking them all would cost each turn the length of the line.
func (s *turns) callNext() {
	if first := s.line.Front(); first != nil {
		close(s.line.Remove(first).(chan struct{}))
	}
}

// interrupt wakes all callers, for something that ends their calls.
func (s *turns) interrupt() {
	s.signal.Notify()
	for s.line.Len() > 0 {
		s.callNext()
	}
}

// interruptedLocked says why a call on s must return now, if it must.
func (c *Conn) interruptedLocked(ctx context.Context, s *turns) error {
	switch {
	case c.user != userOpen:
		return net.ErrClosed
	case s.expired:
		return os.ErrDeadlineExceeded
	}
	return ctx.Err()
}

// enterLocked waits for the caller's turn on s. Calls take turns so that their bytes do not mix.
func (c *Conn) enterLocked(ctx context.Context, s *turns) error {
	for overtaken := false; ; overtaken = true {
		if err := c.interruptedLocked(ctx, s); err != nil {
			if !s.busy {
				s.callNext() // the turn may have been this caller's
			}
			return err
		}
		if !s.busy {
			s.busy = true
			return nil
		}
		called := make(chan struct{})
		place := s.line.PushBack(called)
		if overtaken {
			s.line.MoveToFront(place)
		}
		c.mu.Unlock()
		select {
		case <-called:
		case <-ctx.Done():
		}
		c.mu.Lock()
		s.line.Remove(place)
	}
}

func (s *turns) leave() {
	s.busy = false
	if s.line.Len() > 0 {
		s.callNext()
	}
}

// waitLocked blocks the caller whose turn it is until its signal is notified. The caller polls the link meanwhile. It
// releases mu.
func (c *Conn) waitLocked(ctx context.Context, s *turns) {
	s.signal.Reset()
	l := c.linkLocked()
	c.mu.Unlock()
	s.signal.Wait(l, ctx)
	c.mu.Lock()
}

// awaitChangeLocked blocks a Flush until the next changeLocked. It releases mu.
func (c *Conn) awaitChangeLocked(ctx context.Context) {
	if c.changed == nil {
		c.changed = make(chan struct{})
	}
	changed, l := c.changed, c.linkLocked()
	c.mu.Unlock()
	l.WhileArmed(func() {
		select {
		case <-changed:
		case <-ctx.Done():
		}
	})
	c.mu.Lock()
}

func (c *Conn) changeLocked() {
	if c.changed != nil {
		close(c.changed)
		c.changed = nil
	}
}

func (c *Conn) wakeAllLocked() {
	c.readers.signal.Notify()
	c.writers.signal.Notify()
	c.changeLocked()
}

// SetDeadline sets the read and the write deadline.
func (c *Conn) SetDeadline(t time.Time) error { return c.setDeadline(t, &c.readers, &c.writers) }

// SetReadDeadline sets when Read, WriteTo and ReceiveMessage give up with [os.ErrDeadlineExceeded].
// The Conn is usable afterwards.
func (c *Conn) SetReadDeadline(t time.Time) error { return c.setDeadline(t, &c.readers) }

// SetWriteDeadline sets when Write, ReadFrom and SendMessage give up with [os.ErrDeadlineExceeded].
// The Conn is usable afterwards.
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.setDeadline(t, &c.writers) }

func (c *Conn) setDeadline(t time.Time, which ...*turns) error {
	c.mu.Lock()
	closed := c.user != userOpen
	if !closed {
		for _, s := range which {
			c.setDeadlineLocked(s, t)
		}
	}
	c.mu.Unlock()
	if closed {
		return c.opError("set", net.ErrClosed)
	}
	return nil
}

func (c *Conn) setDeadlineLocked(s *turns, t time.Time) {
	s.stop()
	s.expired, s.deadline = false, time.Time{}
	if t.IsZero() {
		return
	}
	now := time.Now()
	left := t.Sub(now)
	s.deadline = now.Add(left)
	switch {
	case left <= 0:
		s.expire()
	case s.timer != nil:
		s.timer.Reset(left)
	default:
		s.timer = time.AfterFunc(left, func() {
			c.mu.Lock()
			defer c.mu.Unlock()
			// The timer may have fired for a deadline that has been moved since.
			if !s.deadline.IsZero() && !time.Now().Before(s.deadline) {
				s.expire()
			}
		})
	}
}

func (s *turns) expire() {
	s.expired = true
	s.interrupt()
}

// unlocked runs f with mu released, so that slow work does not keep completion handlers waiting.
func (c *Conn) unlocked(f func()) {
	c.mu.Unlock()
	defer c.mu.Lock()
	f()
}

// relock lets a waiting completion handler take mu between two pieces of a long copy.
func (c *Conn) relock() { c.unlocked(func() {}) }
