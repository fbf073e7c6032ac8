package stack

import (
	"context"
	"errors"
	"io"

	"github.com/goxprt/xprt/transport/rpc"
)

// ReadAt returns a stack whose client reads each reply from an export, and sends no request. It suits
// only the Fixed service, so it is not among those that a user picks from.
func ReadAt() Stack {
	return Stack{Name: "xprt-readat", RPC: true, Shared: true, Resumes: true, Listen: listenExport, Dial: dialExport, Alloc: allocBuffer}
}

func listenExport(spec Spec, h Handler) (Server, error) {
	mem, buffer, err := allocBuffer(spec.Reply)
	if err != nil {
		return nil, err
	}
	copy(mem, h(nil))
	var mux rpc.Mux
	mux.Handle(Proc, func(_ context.Context, req *rpc.Request, reply *rpc.Reply) error {
		export, err := req.Peer.Export(mem, rpc.ReadOnly) // it ends with the client
		if err == nil {
			_, err = reply.Write(export.Handle())
		}
		return err
	})
	server, err := spec.ServeRPC(&mux)
	if err != nil {
		return nil, errors.Join(err, buffer.Close())
	}
	return exportServer{server, buffer}, nil
}

type exportServer struct {
	Server
	buffer io.Closer
}

func (s exportServer) Close() error { return errors.Join(s.Server.Close(), s.buffer.Close()) }

func dialExport(ctx context.Context, url string, spec Spec, path *Path) (Client, error) {
	c, err := spec.DialRPC(ctx, url, path)
	if err != nil {
		return nil, err
	}
	call := rpc.Call{Proc: Proc}
	if err := c.Do(ctx, &call); err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return exportClient{rpcClient{c}, call.Results}, nil
}

type exportClient struct {
	rpcClient
	handle []byte
}

func (c exportClient) Call(_, buf []byte) ([]byte, error) {
	return buf, c.c.ReadAt(context.Background(), c.handle, buf, 0)
}
