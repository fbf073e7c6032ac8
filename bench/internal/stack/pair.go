package stack

import (
	"context"
	"errors"

	"github.com/goxprt/xprt/transport/rpc"
)

// WithRPCPair runs f on a client of a new server in this process, and closes both.
func WithRPCPair(spec Spec, mux *rpc.Mux, f func(*rpc.Client) error) (err error) {
	cfg, err := spec.rpcConfig(nil)
	if err != nil {
		return err
	}
	server, err := rpc.Listen(spec.Addr, mux, cfg)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, server.Close()) }()
	client, err := rpc.Dial(context.Background(), server.URL(), cfg)
	if err != nil {
		return err
	}
	return errors.Join(f(client), client.Close())
}
