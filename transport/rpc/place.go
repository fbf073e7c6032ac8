package rpc

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"log/slog"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/internal/rpcwire"
)

var (
	errPlacePanic = errors.New("the Placer panicked")
	errNotHandled = errors.New("rpc: the call was given up or its link failed, or its handler did not return")
)

// A Placer chooses where a call's Data of the given size lands, or refuses the call with an error as a
// [Handler] would. req is the handler's, without Data. A Placer runs before all middleware, so it must check
// the caller's rights itself.
//
// It may run again for the same call, if a link fails while the data is fetched. With an xprt client that
// is after the first placement's Done.
type Placer func(ctx context.Context, req *Request, size int) (Placement, error)

// A Placement is a [Placer]'s choice.
type Placement struct {
	// Into takes the data at its start. If it lies in a [Buffer], large data is fetched straight into it.
	// If it is nil, the data goes to the server's own memory, which is valid until the handler returns.
	Into []byte
	// Done, if not nil, is called once, when xprt no longer touches Into. Its error is the handler's, or
	// says that the handler has not run to its end; in that case any part of Into may have been written.
	// After a handler it runs before the reply is sent.
	Done func(err error)
}

// A placement is one run of a Placer, and the landing of the data. Its call's worker owns it.
type placement struct {
	placer Placer
	size   int64
	call   *invocation
	after  <-chan struct{} // the end of the slot's last placement, or nil
	ended  chan struct{}   // nil unless the data had yet to be fetched

	Placement
	state  placementState
	err    error          // refuses the call
	buffer *region.Buffer // holds Into, or nil
	direct bool           // the data is fetched into that
}

type placementState uint8

const (
	unasked placementState = iota
	chosen
	finished
)

// ask runs the Placer.
func (pl *placement) ask() {
	pl.state, pl.err = chosen, errPlacePanic
	choice, err := pl.placer(&pl.call.ctx, &pl.call.request, int(pl.size))
	if pl.err = err; err != nil {
		return
	}
	pl.Placement = choice
	if choice.Into != nil && int64(len(choice.Into)) < pl.size {
		pl.err = fmt.Errorf("the Placer gave %d bytes for Data of %d", len(choice.Into), pl.size)
	} else if choice.Into != nil {
		pl.Into = choice.Into[:pl.size:pl.size]
		pl.buffer = region.UseBuffer(pl.Into)
	}
}

// needsNoLoad reports whether the call runs on its inline part. pl may be nil.
func (pl *placement) needsNoLoad() bool { return pl != nil && (pl.err != nil || pl.direct) }

// serve completes the request, and passes it to next unless it is refused.
func (pl *placement) serve(next Handler) error {
	v := pl.call
	data, err := pl.split(&v.request, pl.needsNoLoad())
	if err == nil && pl.state == unasked {
		pl.ask()
	}
	if err == nil && pl.buffer.Stuck() {
		err = ErrBufferExposed
	}
	if err = cmp.Or(pl.err, err); err == nil {
		v.request.Data = data
		if pl.Into != nil {
			v.request.Data = pl.Into
			copy(pl.Into, data)
		}
		err = next(&v.ctx, &v.request, &v.reply)
	}
	pl.finish(err)
	return err
}

// split takes the opaque off the end of the arguments, and returns its bytes. If they travel apart, only
// its length word is there.
func (pl *placement) split(req *Request, apart bool) (data []byte, err error) {
	tail := int64(4)
	if !apart {
		tail += pl.size + -pl.size&3
	}
	at := int64(len(req.Args)) - tail
	if at < 0 || int64(binary.BigEndian.Uint32(req.Args[at:])) != pl.size {
		return nil, fmt.Errorf("%w: they do not end in Data of %d bytes", ErrGarbageArgs, pl.size)
	}
	if !apart {
		data = req.Args[at+4:][:pl.size:pl.size]
	}
	req.Args = req.Args[:at:at]
	return data, nil
}

func (pl *placement) finish(err error) {
	pl.state = finished
	pl.buffer.Done()
	if pl.ended != nil {
		defer close(pl.ended)
	}
	if pl.Done != nil {
		pl.Done(err)
	}
}

// dropPlacementLocked ends the placement of a task, if it has one that no handler has ended.
func (p *peer) dropPlacementLocked(t *task) {
	if pl := t.placement; pl != nil && pl.state != finished {
		p.pool.running.Go(func() {
			pl.call.ctx.Cancel()
			pl.call.seal()
			p.runHook("Placement.Done", func() { pl.finish(errNotHandled) })
		})
	}
}

// planPlacementLocked makes t a taskPlace if its procedure has a Placer, and its Data has yet to be fetched.
func (p *peer) planPlacementLocked(t *task) {
	var call codec.CallHeader
	if _, err := call.Parse(t.inline); err != nil {
		return
	}
	placer := p.server.placers[Proc{call.Program, call.Version, call.Procedure}]
	if placer == nil {
		return
	}
	t.kind = taskPlace
	t.placement = &placement{placer: placer, size: t.exchange.DataSize, call: t.call, after: t.slot.placed, ended: make(chan struct{})}
	t.slot.placing, t.slot.placed = &t.call.ctx, t.placement.ended
}

// placeLocked asks a call's Placer, and passes the call on to be loaded. It releases mu meanwhile.
func (p *peer) placeLocked(w *worker) {
	r, t := &w.runner, &w.task
	pl, refused := t.placement, p.screenLocked(t.call.request.XID) != nil
	r.server, r.extended = p.server, p.extended
	p.mu.Unlock()
	returned := false
	defer func() { // also if the Placer ends its goroutine
		if !returned {
			p.server.notePanic("Placer", recover(), slog.String("proc", t.call.request.label()), slog.Any("remote", t.call.request.Remote))
		}
		p.mu.Lock()
		t.kind = taskLoad
		p.pool.tasks.Push(*t)
	}()
	if pl.after != nil {
		<-pl.after
	}
	if !refused {
		r.place(t)
	}
	returned = true
}

// place asks the Placer of a call that has only its inline part. If that is at fault, the call is left to
// fail in the usual way.
func (r *runner) place(t *task) {
	pl, req := t.placement, &t.call.request
	if _, err := r.parse(t, t.inline); err != nil {
		return
	}
	if _, err := pl.split(req, true); err != nil || int64(len(req.Args))+pl.size > int64(r.server.cfg.MaxPayload) {
		return
	}
	pl.ask()
	pl.direct = pl.buffer != nil
}

// landLocked is the load of a call that needsNoLoad. It releases mu meanwhile.
func (pl *placement) landLocked(t *task) rpcwire.Load {
	if pl.err != nil {
		return rpcwire.Load{Message: t.inline}
	}
	return t.wire.(rpcwire.Mover).LandLocked(t.exchange, t.inline, pl.Into, pl.buffer)
}
