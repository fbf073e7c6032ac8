package sim

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/goxprt/xprt/transport/rpc"
)

// A step is one call of an operation: the first at depth 0, or one nested in it.
type step struct {
	op    op
	depth int
}

// A caller is an rpc.Client, or the rpc.Peer through which a server calls one back.
type caller interface {
	Do(context.Context, *rpc.Call) error
}

// header is the size of what starts a call's arguments: the job, the operation and the depth.
const header = 12

// context returns an operation's context, which in the storm may have a time-out.
func (j *job) context(r round) (context.Context, context.CancelFunc) {
	if r == stormRound && j.Timeout > 0 {
		return context.WithTimeout(context.Background(), time.Duration(j.Timeout))
	}
	return context.WithCancel(context.Background())
}

// succeeded reports whether an operation succeeded. It fails the run on any error but a planned
// time-out.
func (j *job) succeeded(r round, err error) bool {
	if r == stormRound && j.Timeout > 0 && errors.Is(err, context.DeadlineExceeded) {
		return false
	}
	j.must(err)
	return true
}

func (j *job) call(r round, o op, scratch *[]byte) {
	ctx, cancel := j.context(r)
	defer cancel()
	var from caller = j.peer.client
	if j.Kind == Callback {
		from = j.peer.served.Load()
	}
	err := j.send(ctx, from, step{op: o}, scratch)
	j.mu.Lock()
	runs := j.runs[step{op: o}]
	j.mu.Unlock()
	if j.succeeded(r, err) && runs == 0 || errors.Is(err, rpc.ErrNotSent) && runs > 0 {
		j.peer.fail(Wrong, "operation %d of %v ran %d times, and returned %v", o, j, runs, err)
	}
}

// send makes one call and checks its results.
func (j *job) send(ctx context.Context, from caller, s step, scratch *[]byte) error {
	call := rpc.Call{Proc: procWork, Args: word(word(word(nil, j.id), int(s.op)), s.depth), Results: *scratch}
	if j.Bulk {
		call.Data = j.request(s.op)
	} else {
		call.Args = append(call.Args, j.request(s.op)...)
	}
	if j.usesInto() {
		call.Into, call.Results = slices.Grow((*scratch)[:0], j.Reply)[:j.Reply], nil
	}
	if err := from.Do(ctx, &call); err != nil {
		return err
	}
	if *scratch = call.Results; j.usesInto() {
		*scratch = call.ResultData
	}
	j.check(s.op, *scratch, j.answer(s.op))
	return nil
}

func (j *job) usesInto() bool { return j.Bulk && j.Kind == Call && j.Reply > 0 }

// handle serves a call at a server, or at the job's client if at is nil.
func (j *job) handle(ctx context.Context, at *server, req *rpc.Request, reply *rpc.Reply) (err error) {
	s := step{op(wordAt(req.Args, 1)), wordAt(req.Args, 2)}
	j.mu.Lock()
	j.runs[s]++
	runs := j.runs[s]
	j.mu.Unlock()
	if runs > 1 {
		j.peer.fail(Wrong, "operation %d of %v ran twice at depth %d", s.op, j, s.depth)
	}
	payload := req.Args[header:]
	if j.Bulk {
		payload, _, _ = rpc.Opaque(payload) // what is malformed fails the check
	}
	j.check(s.op, payload, j.request(s.op))
	if s.op%2 == 0 {
		defer req.Release()
	}

	switch deeper := (step{s.op, s.depth + 1}); {
	case s.depth == j.Depth:
		j.hold()
	case j.Kind == Bounce:
		err = j.send(ctx, req.Peer, deeper, new([]byte))
	default:
		err = j.send(ctx, at.next, deeper, new([]byte))
	}
	switch answer := j.answer(s.op); {
	case err != nil:
	case !j.usesInto():
		_, err = reply.Write(answer)
	case s.op%3 == 2:
		err = reply.Lend(answer, nil)
	default:
		err = reply.WriteData(answer)
	}
	return err
}

// openExport makes one export, with a part for each worker.
func (j *job) openExport() {
	if j.export != nil {
		return
	}
	var err error
	j.buffer, err = rpc.NewBuffer(j.workers() * j.Size)
	j.must(err)
	j.export, err = j.peer.served.Load().Export(j.buffer.Bytes(), rpc.ReadWrite)
	j.must(err)
}

// access writes a worker's part and reads it back. Only the read may time out, since a write that had
// been given up could still land.
func (j *job) access(r round, o op, scratch *[]byte) {
	client, handle := j.peer.client, j.export.Handle()
	offset := int(o) % j.workers() * j.Size
	j.must(client.WriteAt(context.Background(), handle, j.request(o), int64(offset)))
	j.check(o, j.buffer.Bytes()[offset:][:j.Size], j.request(o))

	ctx, cancel := j.context(r)
	defer cancel()
	*scratch = slices.Grow((*scratch)[:0], j.Size)[:j.Size]
	if j.succeeded(r, client.ReadAt(ctx, handle, *scratch, int64(offset))) {
		j.check(o, *scratch, j.request(o))
	}
}

func (j *job) close() {
	if j.export != nil {
		j.peer.must(j.export.Close(), "close an export")
	}
	if j.buffer != nil {
		j.peer.must(j.buffer.Close(), "close a buffer")
	}
}
