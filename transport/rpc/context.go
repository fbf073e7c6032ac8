package rpc

import (
	"context"
	"sync"
	"time"
)

// A callContext is a handler's context. Most handlers never wait on theirs, so the channel and the
// timer are made only for one that does. It is not reused, since a handler may pass it on.
type callContext struct {
	deadline time.Time

	mu    sync.Mutex
	err   error
	inner context.Context // made by Done; from then on it has the truth
	stop  context.CancelFunc
}

func (c *callContext) Deadline() (time.Time, bool) { return c.deadline, !c.deadline.IsZero() }

func (c *callContext) Done() <-chan struct{} {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.inner == nil {
		err := c.errLocked()
		if c.deadline.IsZero() || err == context.Canceled { //nolint:errorlint // one of two values, never wrapped
			c.inner, c.stop = context.WithCancel(context.Background())
		} else {
			c.inner, c.stop = context.WithDeadline(context.Background(), c.deadline)
		}
		if err != nil {
			c.stop()
		}
	}
	return c.inner.Done()
}

func (c *callContext) Err() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.errLocked()
}

func (c *callContext) errLocked() error {
	if c.inner != nil {
		return c.inner.Err()
	}
	if c.err == nil && !c.deadline.IsZero() && time.Until(c.deadline) <= 0 {
		c.err = context.DeadlineExceeded
	}
	return c.err
}

// Value lets contexts derived from this one attach to the inner one, without a goroutine.
func (c *callContext) Value(key any) any {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.inner == nil {
		return nil
	}
	return c.inner.Value(key)
}

// cancel ends the context. It does not block, and runs no code of the handler's.
func (c *callContext) cancel() {
	c.mu.Lock()
	stop := c.stop
	if c.errLocked() == nil {
		c.err = context.Canceled
	}
	c.mu.Unlock()
	if stop != nil {
		stop()
	}
}
