package main

import (
	"context"
	"errors"
	"slices"

	"go.uber.org/atomic"
	"google.golang.org/grpc"

	pb "github.com/goxprt/xprt/examples/grpc/storepb"
	"github.com/goxprt/xprt/transport/rpc"
	"github.com/goxprt/xprt/transport/rpc/xgrpc"
)

// A cluster does an orchestrator's job: it starts and stops servers, and tells everybody where they are.
type cluster struct {
	addr    string // where each server listens; its port is 0, so each gets its own
	nodes   []*node
	clients *rpc.Pool
	puts    atomic.Int64 // how many Put handlers have run, on all servers
}

// A node is one server.
type node struct {
	server *rpc.Server
	others *rpc.Pool
}

// add starts a server, after copying the other servers' entries to it.
func (c *cluster) add(ctx context.Context) (err error) {
	n := new(node)
	if n.others, err = rpc.NewPool(c.addrs(nil), nil); err != nil {
		return err
	}
	s := newStore(pb.NewReplicaClient(xgrpc.NewClient(n.others)))
	for _, addr := range c.addrs(nil) {
		if err := catchUp(ctx, s, addr); err != nil {
			return errors.Join(err, n.others.Close())
		}
	}

	// An xgrpc server stands in for a *grpc.Server, and adds the services to an ordinary rpc.Mux.
	var mux rpc.Mux
	services := xgrpc.NewServer(&mux, xgrpc.ChainUnaryInterceptor(c.countPuts))
	pb.RegisterStoreServer(services, s)
	pb.RegisterReplicaServer(services, s)
	if n.server, err = rpc.Listen(c.addr, &mux, nil); err != nil {
		return errors.Join(err, n.others.Close())
	}
	c.nodes = append(c.nodes, n)
	return c.announce()
}

// catchUp copies the entries of the server at addr to s.
func catchUp(ctx context.Context, s *store, addr string) error {
	client, err := rpc.Dial(ctx, addr, nil)
	if err != nil {
		return err
	}
	defer client.Close()
	return s.copyFrom(ctx, pb.NewReplicaClient(xgrpc.NewClient(client)))
}

func (c *cluster) countPuts(ctx context.Context, req any, info *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
	if info.FullMethod == pb.Store_Put_FullMethodName {
		c.puts.Inc()
	}
	return next(ctx, req)
}

// replaceOldest stops a server, whose entries are lost, and starts another. The Pools are not told
// beforehand: they find the server gone, and call the others.
func (c *cluster) replaceOldest(ctx context.Context) error {
	old := c.nodes[0]
	c.nodes = slices.Delete(c.nodes, 0, 1)
	if err := errors.Join(old.server.Shutdown(ctx), old.others.Close()); err != nil {
		return err
	}
	return c.add(ctx)
}

// announce gives each Pool the current addresses.
func (c *cluster) announce() error {
	err := c.clients.SetAddrs(c.addrs(nil))
	for _, n := range c.nodes {
		err = errors.Join(err, n.others.SetAddrs(c.addrs(n)))
	}
	return err
}

func (c *cluster) addrs(except *node) (addrs []string) {
	for _, n := range c.nodes {
		if n != except {
			addrs = append(addrs, n.server.URL())
		}
	}
	return addrs
}

// breakLinks drops every link, as a failure would.
func (c *cluster) breakLinks() {
	for _, n := range c.nodes {
		n.server.Reconnect()
	}
}

func (c *cluster) close() error {
	err := c.clients.Close()
	for _, n := range c.nodes {
		err = errors.Join(err, n.others.Close(), n.server.Close())
	}
	return err
}
