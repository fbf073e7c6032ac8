package rpc

import (
	"context"
	"time"

	"go.uber.org/atomic"
)

// A callContext is a handler's context. Most handlers never wait on theirs, so the channel and the
// timer are made only for one that does. It is not reused, since a handler may pass it on.
type callContext struct {
	deadline time.Time
	inner    atomic.Pointer[innerContext] // nil until the context ends or is waited on; then it has the truth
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

// current returns the inner context, which is nil only if this one has not ended.
func (c *callContext) current() *innerContext {
	if c.inner.Load() == nil && !c.deadline.IsZero() && time.Until(c.deadline) <= 0 {
		c.inner.CompareAndSwap(nil, expiredContext)
	}
	return c.inner.Load()
}

func (c *callContext) Done() <-chan struct{} {
	if c.current() == nil {
		inner := new(innerContext)
		if c.deadline.IsZero() {
			inner.Context, inner.stop = context.WithCancel(context.Background())
		} else {
			inner.Context, inner.stop = context.WithDeadline(context.Background(), c.deadline)
		}
		if !c.inner.CompareAndSwap(nil, inner) {
			inner.stop()
		}
	}
	return c.inner.Load().Done()
}

func (c *callContext) Err() error {
	if inner := c.current(); inner != nil {
		return inner.Err()
	}
	return nil
}

// Value lets contexts derived from this one attach to the inner one, without a goroutine.
func (c *callContext) Value(key any) any {
	if inner := c.inner.Load(); inner != nil {
		return inner.Value(key)
	}
	return nil
}

// cancel ends the context. It does not block, and runs no code of the handler's.
func (c *callContext) cancel() {
	if c.current() != nil || !c.inner.CompareAndSwap(nil, cancelledContext) {
		c.inner.Load().stop()
	}
}
