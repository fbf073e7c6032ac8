package sim

import (
	"cmp"
	"context"
	"errors"
	"io"
	"slices"
	"sync"

	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/transport/rpc"
)

// A pipe is one end of a Conn or of a stream.
type pipe interface {
	send(p []byte) error
	// receive returns the next payload, in buf if it fits. Only a stream of bytes needs to be told its
	// size.
	receive(buf []byte, size int) ([]byte, error)
}

type (
	bytePipe    struct{ *transport.Conn }
	messagePipe struct{ *transport.Conn }
	streamPipe  struct{ *rpc.Stream }
)

func (c bytePipe) send(p []byte) error {
	_, err := c.Write(p)
	return err
}

func (c bytePipe) receive(buf []byte, size int) ([]byte, error) {
	buf = slices.Grow(buf[:0], size)[:size]
	n, err := io.ReadFull(c, buf)
	return buf[:n], err
}

func (c messagePipe) send(p []byte) error { return c.SendMessage(context.Background(), p) }

func (c messagePipe) receive(buf []byte, _ int) ([]byte, error) {
	return c.ReceiveMessage(context.Background(), buf)
}

func (s streamPipe) send(p []byte) error                       { return s.Send(p) }
func (s streamPipe) receive(buf []byte, _ int) ([]byte, error) { return s.Recv(buf) }

func (p *peer) pipe(conn *transport.Conn) pipe {
	if p.group.Messages {
		return messagePipe{conn}
	}
	return bytePipe{conn}
}

func (p *peer) checkEnd(from pipe) {
	switch extra, err := from.receive(nil, 1); {
	case err == nil:
		p.fail(Wrong, "%v got %.16x after the end", p, extra)
	case !errors.Is(err, io.EOF) && !p.vanishes():
		p.must(err, p.name+" waits for the end")
	}
}

// flow does a job on the peer's Conn, or on an RPC stream of its own.
func (j *job) flow(r round) {
	p := j.peer
	if p.conn != nil {
		var accepted sync.WaitGroup
		defer accepted.Wait()
		accepted.Go(func() { j.playSide(r, p.pipe(p.accepted), j.Kind == Download) })
		j.playSide(r, p.pipe(p.conn), j.Kind != Download)
		return
	}
	stream, err := p.client.Open(context.Background(), &rpc.Call{Proc: procStream, Args: word(word(nil, j.id), int(r))})
	j.must(err)
	defer stream.Close()
	j.playSide(r, streamPipe{stream}, j.Kind != Download)
	j.must(stream.CloseSend())
	p.checkEnd(streamPipe{stream})
}

func (j *job) serveStream(r round, stream *rpc.Stream) {
	var side sync.WaitGroup // job.must may end its goroutine, which must not be the handler's
	side.Go(func() {
		j.playSide(r, streamPipe{stream}, j.Kind == Download)
		j.peer.checkEnd(streamPipe{stream})
	})
	side.Wait()
}

func (j *job) playSide(r round, end pipe, sender bool) {
	var buf []byte
	expect := func(o op, want []byte) {
		var err error
		buf, err = end.receive(buf, len(want))
		j.must(err)
		j.check(o, buf, want)
	}
	for i := range j.Count {
		o := j.op(r, 0, i)
		if sender {
			j.must(end.send(j.request(o)))
			j.checkUnread((i + 1) * j.Size)
		} else {
			j.hold()
			expect(o, j.request(o))
		}
		switch {
		case j.Kind != PingPong:
		case sender:
			expect(o, j.answer(o))
		default:
			j.must(end.send(j.answer(o)))
		}
		if sender {
			j.Gap.sleep()
		}
	}
}

// checkUnread checks that flow control stops a sender whose receiver has stopped.
func (j *job) checkUnread(sent int) {
	p := j.peer
	limit := streamWindow + j.Size
	if p.conn != nil {
		// Nothing has been read, so a window that is not set has had no reason to grow.
		limit = max(cmp.Or(p.group.Settings.Window, firstWindow), cmp.Or(p.plan.Settings.Window, firstWindow))
	}
	if j.Stopped && p.ending.Err() == nil && sent > limit {
		p.fail(OverLimit, "%v has sent %d bytes to a stopped receiver; the limit is %d", j, sent, limit)
	}
}
