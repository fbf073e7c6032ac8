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
	inner *innerContext // nil until the context ends or is waited on; from then on it has the truth
}

type innerContext struct {
	context.Context
	stop context.CancelFunc
}

// Contexts that end before anybody waits on them share these.
var (
	cancelledContext = ended(context.WithCancel(context.Background()))
	expiredContext   = ended(context.WithDeadline(context.Background(), time.Unix(0, 0)))
)

func ended(ctx context.Context, stop context.CancelFunc) *innerContext {
	stop()
	return &innerContext{Context: ctx, stop: func() {}}
}

func (c *callContext) Deadline() (time.Time, bool) { return c.deadline, !c.deadline.IsZero() }

// currentLocked returns the inner context, which is nil only if this one has not ended.
func (c *callContext) currentLocked() *innerContext {
	if c.inner == nil && !c.deadline.IsZero() && time.Until(c.deadline) <= 0 {
		c.inner = expiredContext
	}
	return c.inner
}

func (c *callContext) Done() <-chan struct{} {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.currentLocked() == nil {
		c.inner = new(innerContext)
		if c.deadline.IsZero() {
			c.inner.Context, c.inner.stop = context.WithCancel(context.Background())
		} else {
			c.inner.Context, c.inner.stop = context.WithDeadline(context.Background(), c.deadline)
		}
	}
	return c.inner.Done()
}

func (c *callContext) Err() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.currentLocked() == nil {
		return nil
	}
	return c.inner.Err()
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
	inner := c.currentLocked()
	if inner == nil {
		c.inner = cancelledContext
	}
	c.mu.Unlock()
	if inner != nil {
		inner.stop()
	}
}
