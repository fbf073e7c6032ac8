package stack

import (
	"context"
	"io"
	"sync"

	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/transport/rpc"
)

// Proc is in the range of program numbers that is free for local use.
var Proc = rpc.Proc{Program: 0x2000_0b0b, Version: 1, Procedure: 1}

// plain reports whether a payload travels as XDR words. Otherwise it is a bulk opaque.
func plain(size int) bool { return size%4 == 0 && size <= 2<<10 }

// RPC returns the stack of xprt's RPC.
func RPC() Stack {
	return Stack{Name: "xprt-rpc", RPC: true, Shared: true, Resumes: true, TLS: true, Listen: listenRPC, Dial: dialRPC, Alloc: allocRPC}
}

func (s Spec) rpcConfig(path *Path) (*rpc.Config, error) {
	cfg, err := s.Config(path)
	if err != nil {
		return nil, err
	}
	secure, err := s.TLS.Config()
	return &rpc.Config{Transport: cfg, TLS: secure, Links: s.Links}, err
}

// ServeRPC starts an RPC server with the settings of s.
func (s Spec) ServeRPC(mux *rpc.Mux) (Server, error) {
	cfg, err := s.rpcConfig(nil)
	if err != nil {
		return nil, err
	}
	server, err := rpc.Listen(s.Addr, mux, cfg)
	if err != nil {
		return nil, err
	}
	return rpcServer{server}, nil
}

// DialRPC connects to an RPC server with the settings of s. The path may be nil.
func (s Spec) DialRPC(ctx context.Context, url string, path *Path) (*rpc.Client, error) {
	cfg, err := s.rpcConfig(path)
	if err != nil {
		return nil, err
	}
	return rpc.Dial(ctx, url, cfg)
}

func listenRPC(spec Spec, h Handler) (Server, error) {
	var mux rpc.Mux
	mux.Handle(Proc, func(_ context.Context, req *rpc.Request, reply *rpc.Reply) (err error) {
		if !spec.Keep {
			req.Release()
		}
		request := req.Args
		if !plain(spec.Size) {
			if request, _, err = rpc.Opaque(request); err != nil {
				return err
			}
		}
		if !plain(spec.Reply) {
			return reply.WriteData(h(request))
		}
		_, err = reply.Write(h(request))
		return err
	})
	return spec.ServeRPC(&mux)
}

type rpcServer struct{ *rpc.Server }

func (s rpcServer) Counters() Counters {
	t := s.Stats()
	return Counters{Reconnects: t.Reconnects, DrainTime: t.DrainTime, DrainTimeouts: t.DrainTimeouts}
}

func dialRPC(ctx context.Context, url string, spec Spec, path *Path) (Client, error) {
	c, err := spec.DialRPC(ctx, url, path)
	if err != nil {
		return nil, err
	}
	return rpcClient{c}, nil
}

type rpcClient struct{ c *rpc.Client }

var rpcCalls = sync.Pool{New: func() any { return new(rpc.Call) }}

func (c rpcClient) Call(request, buf []byte) ([]byte, error) {
	call := rpcCalls.Get().(*rpc.Call)
	defer rpcCalls.Put(call)
	*call = rpc.Call{Proc: Proc, Args: request, Results: call.Results[:0]}
	if !plain(len(request)) {
		call.Args, call.Data = nil, request
	}
	if !plain(len(buf)) {
		call.Into = buf
	}
	if err := c.c.Do(context.Background(), call); err != nil || call.Into != nil {
		return call.ResultData, err
	}
	return append(buf[:0], call.Results...), nil
}

func (c rpcClient) Break()       { c.c.Reconnect() }
func (c rpcClient) Close() error { return c.c.Close() }

func (c rpcClient) Paths() []transport.PathStats { return c.c.Paths() }

func (c rpcClient) Counters() Counters { return RPCCounters(c.c.Stats()) }

// RPCCounters picks the Counters from an RPC client's statistics.
func RPCCounters(t rpc.ClientStats) Counters {
	return Counters{t.Provider, t.Reconnects, t.DialAttempts, 0, t.Resends, t.DrainTime, t.DrainTimeouts}
}

func allocRPC(size int) ([]byte, io.Closer, error) {
	if plain(size) {
		return make([]byte, size), nil, nil
	}
	return allocBuffer(size)
}

func allocBuffer(size int) ([]byte, io.Closer, error) {
	b, err := rpc.NewBuffer(size)
	if err != nil {
		return nil, nil, err
	}
	return b.Bytes()[:size], b, nil
}
