package wire

import (
	"context"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/internal/quota"
)

// A Context is a handler's context. Most handlers never wait on theirs, so the channel and the
// timer are made only for one that does. It is not reused, since a handler may pass it on.
type Context struct {
	deadline time.Time
	level    int                          // of the call's nesting
	inner    atomic.Pointer[innerContext] // nil until the context ends or is waited on; from then on it decides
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

type levelKey struct{}

// Level returns the depth of nesting of a call that is made under ctx.
func Level(ctx context.Context) int {
	if outer, ok := ctx.Value(levelKey{}).(*Context); ok {
		return min(outer.level+1, quota.Levels-1)
	}
	return 0
}

// Deadline implements [context.Context].
func (c *Context) Deadline() (time.Time, bool) { return c.deadline, !c.deadline.IsZero() }

// current returns the inner context, which is nil only if this one has not ended.
func (c *Context) current() *innerContext {
	if c.inner.Load() == nil && !c.deadline.IsZero() && time.Until(c.deadline) <= 0 {
		c.inner.CompareAndSwap(nil, expiredContext)
	}
	return c.inner.Load()
}

// Done implements [context.Context].
func (c *Context) Done() <-chan struct{} {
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

// Err implements [context.Context].
func (c *Context) Err() error {
	if inner := c.current(); inner != nil {
		return inner.Err()
	}
	return nil
}

// Value lets contexts derived from this one attach to the inner one, without a goroutine.
func (c *Context) Value(key any) any {
	if key == (levelKey{}) {
		return c
	}
	if inner := c.inner.Load(); inner != nil {
		return inner.Value(key)
	}
	return nil
}

// Cancel ends the context. It does not block, and runs no code of the handler's.
func (c *Context) Cancel() {
	if c.current() != nil || !c.inner.CompareAndSwap(nil, cancelledContext) {
		c.inner.Load().stop()
	}
}
