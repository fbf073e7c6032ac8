package main

import (
	"context"
	"io"
	"net"

	"storj.io/drpc"
	"storj.io/drpc/drpcconn"
	"storj.io/drpc/drpcmanager"
	"storj.io/drpc/drpcserver"
	"storj.io/drpc/drpcstream"
	"storj.io/drpc/drpcwire"

	"github.com/goxprt/xprt/bench/internal/stack"
)

// drpcOptions sends each message as one frame.
var drpcOptions = drpcmanager.Options{
	Reader: drpcwire.ReaderOptions{MaximumBufferSize: 2 * stack.MaxSize},
	Stream: drpcstream.Options{SplitSize: -1},
}

// drpcStack gives each caller a connection, since one carries a call at a time.
func drpcStack() stack.Stack {
	return stack.Stack{
		Name: "drpc", RPC: true,
		Listen: func(spec stack.Spec, h stack.Handler) (stack.Server, error) {
			ln, err := spec.ListenTCP()
			if err != nil {
				return nil, err
			}
			// Without a flush of its own, the reply leaves in one write with the end of its stream.
			options := drpcserver.Options{Manager: drpcOptions}
			options.Manager.Stream.ManualFlush = true
			return stack.Accept(ln, func(c net.Conn) {
				_ = drpcserver.NewWithOptions(&drpcHandler{h: h}, options).ServeOne(context.Background(), c)
			}), nil
		},
		Dial: func(ctx context.Context, url string, _ stack.Spec, path *stack.Path) (stack.Client, error) {
			return stack.Redial(ctx, stack.NewSocket(url, path), func(c net.Conn) (stack.Call, io.Closer) {
				conn := drpcconn.NewWithOptions(c, drpcconn.Options{Manager: drpcOptions})
				return func(request, buf []byte) ([]byte, error) {
					err := conn.Invoke(context.Background(), "c", rawEncoding{}, &request, &buf)
					return buf, err
				}, conn
			})
		},
	}
}

// A drpcHandler serves one connection.
type drpcHandler struct {
	h              stack.Handler
	request, reply []byte
}

func (d *drpcHandler) HandleRPC(stream drpc.Stream, _ string) error {
	if err := stream.MsgRecv(&d.request, rawEncoding{}); err != nil {
		return err
	}
	d.reply = d.h(d.request)
	return stream.MsgSend(&d.reply, rawEncoding{})
}

// rawEncoding's messages are of the type *[]byte.
type rawEncoding struct{}

func (rawEncoding) Marshal(m drpc.Message) ([]byte, error) { return *m.(*[]byte), nil }

func (rawEncoding) Unmarshal(data []byte, m drpc.Message) error {
	p := m.(*[]byte)
	*p = append((*p)[:0], data...)
	return nil
}
