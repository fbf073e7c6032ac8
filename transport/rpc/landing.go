package rpc

import (
	"context"
	"fmt"
	"log/slog"
	"sync"

	"github.com/goxprt/xprt/internal/region"
)

// A landing is the Data of a call whose procedure has a Placer.
type landing struct {
	placer Placer
	size   int
	once   sync.Once // middleware may run the handler again
	data   []byte
	err    error

	// Guarded by the invocation's mu, until that is concluded.
	done   func(error)
	buffer *region.Buffer // holds data, or nil
}

// land gives req its Data, after all middleware and just before the handler.
func (v *invocation) land(ctx context.Context, req *Request) error {
	l := v.landing
	l.once.Do(func() {
		l.err = errPlacePanic
		l.data, l.err = v.place(ctx, req)
	})
	req.Data = l.data
	return l.err
}

func (v *invocation) place(ctx context.Context, req *Request) ([]byte, error) {
	l := v.landing
	choice, err := v.ask(ctx, req)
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
		if l.buffer = region.UseBuffer(into); l.buffer.Stuck() {
			return nil, ErrBufferExposed
		}
	}
	return v.in.Body.LoadData(&v.ctx, into)
}

// ask runs the Placer.
func (v *invocation) ask(ctx context.Context, req *Request) (choice Placement, err error) {
	defer func() {
		if cause := recover(); cause != nil {
			v.peer.service.notePanic("Placer", cause, slog.String("proc", req.label()), slog.Any("remote", req.Remote))
			err = errPlacePanic
		}
	}()
	return v.landing.placer(ctx, req, v.landing.size)
}

// finish ends the placement with the call's error. l may be nil, or finished already.
func (l *landing) finish(err error) {
	if l == nil {
		return
	}
	done := l.done
	l.buffer.Done()
	if l.done, l.buffer = nil, nil; done != nil {
		done(err)
	}
}
