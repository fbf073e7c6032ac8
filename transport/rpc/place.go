package rpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"

	"github.com/goxprt/xprt/internal/region"
)

var (
	errPlacePanic  = errors.New("the Placer panicked")
	errUnplaceable = fmt.Errorf("%w: the procedure has a Placer, so a client that is not xprt must send its Data as one Read chunk at the end",
		ErrGarbageArgs)
	errNotHandled = errors.New("rpc: the handler has not run to its end")
)

// A Placer chooses where a call's Data of the given size lands, or refuses the call with an error as a
// [Handler] would. req is the handler's, without Data. It runs once, after the middleware
// has passed the call on.
type Placer func(ctx context.Context, req *Request, size int) (Placement, error)

// A Placement is a [Placer]'s choice.
type Placement struct {
	// Into takes the data at its start. If it lies in a [Buffer], large data is fetched straight into it.
	// If it is nil, the data goes to the server's own memory, as Args do.
	Into []byte
	// Done, if not nil, is called once, when xprt no longer touches Into. Its error is the handler's, or
	// says that the handler has not run to its end; in that case any part of Into may have been written.
	// After a handler it runs before the reply is sent.
	Done func(err error)
}

// A placing is the Data of a call whose procedure has a Placer.
type placing struct {
	placer Placer
	size   int
	once   sync.Once // middleware may run the handler again
	data   []byte
	err    error

	// Guarded by the invocation's mu, until conclude.
	done   func(error)
	landed bool
	buffer *region.Buffer // holds data, or nil
}

// land gives req its Data, after all middleware and just before the handler.
func (v *invocation) land(ctx context.Context, req *Request) error {
	l := v.placing
	l.once.Do(func() {
		l.err = errPlacePanic
		l.data, l.err = v.place(ctx, req)
	})
	req.Data = l.data
	return l.err
}

func (v *invocation) place(ctx context.Context, req *Request) ([]byte, error) {
	l := v.placing
	choice, err := v.runPlacer(ctx, req)
	if err != nil {
		return nil, err
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.in == nil { // middleware has answered meanwhile
		if choice.Done != nil {
			go v.peer.runHook("Placement.Done", func() { choice.Done(errNotHandled) })
		}
		return nil, errReplied
	}
	l.done = choice.Done
	into := choice.Into
	if into != nil {
		if len(into) < l.size {
			return nil, fmt.Errorf("the Placer gave %d bytes for Data of %d", len(into), l.size)
		}
		into = into[:l.size:l.size]
		if l.buffer = region.UseBuffer(into); l.buffer.Quarantined() {
			return nil, ErrBufferExposed
		}
	}
	data, err := v.in.Body.LoadData(&v.ctx, into)
	err = cmp.Or(err, v.ctx.Err())
	l.landed = err == nil
	return data, err
}

// runPlacer turns a panic of the Placer into an error.
func (v *invocation) runPlacer(ctx context.Context, req *Request) (choice Placement, err error) {
	defer func() {
		if cause := recover(); cause != nil {
			v.peer.service.notePanic("Placer", cause, slog.String("proc", req.label()), slog.Any("remote", req.Remote))
			err = errPlacePanic
		}
	}()
	return v.placing.placer(ctx, req, v.placing.size)
}

// finish ends the placement with the call's error. l may be nil, or finished already.
func (l *placing) finish(err error) {
	if l == nil {
		return
	}
	if !l.landed || errors.Is(err, errPanic) { // middleware may have hidden the cause
		err = errors.Join(errNotHandled, err)
	}
	done := l.done
	l.buffer.Done()
	if l.done, l.buffer = nil, nil; done != nil {
		done(err)
	}
}
