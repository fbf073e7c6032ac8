package suite

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"

	"github.com/goxprt/xprt/bench/internal/check"
	"github.com/goxprt/xprt/bench/internal/stack"
	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/transport/rpc"
)

const (
	// connsPerClient is how many of a soak's Conns there are for each of its RPC clients.
	connsPerClient = 4
	// callersPerClient is enough to keep several links in use.
	callersPerClient = 4
)

var echoProc = rpc.Proc{Program: 0x2000_0b0b, Version: 1, Procedure: 2}

// An rpcLoad is the RPC side of a soakRun: a server that enters each call in a ledger, and its clients.
type rpcLoad struct {
	server  *rpc.Server
	clients []*rpc.Client
	callers []*rpcCaller
	ledger  check.Ledger
}

// An rpcCaller is a goroutine that makes one call at a time.
type rpcCaller struct {
	client   *rpc.Client
	id       uint32
	answered progress
	// verified counts bytes.
	verified uint64
}

func (r *soakRun) startRPCLoad(cfg *transport.Config, clients int) (err error) {
	load := &r.load
	var mux rpc.Mux
	mux.Handle(echoProc, func(_ context.Context, req *rpc.Request, reply *rpc.Reply) error {
		req.Release()
		record, _, err := rpc.Opaque(req.Args)
		if err != nil {
			return err
		}
		load.ledger.See(record)
		return reply.WriteData(record)
	})
	addr := stack.Spec{Addr: r.addr}
	if addr.Scheme() == "mem" {
		addr.Addr += "-rpc"
	} else {
		addr = addr.At(0)
	}
	if load.server, err = rpc.Listen(addr.Addr, &mux, &rpc.Config{Transport: cfg}); err != nil {
		return err
	}
	routes, err := r.fabric.Routes(load.server.URL())
	if err != nil {
		return err
	}
	for i := range clients {
		ctx, cancel := context.WithTimeout(context.Background(), r.patience)
		client, err := rpc.Dial(ctx, routes[0], &rpc.Config{Transport: r.dialConfig(cfg, routes, i), Links: r.links})
		cancel()
		if err != nil {
			return err
		}
		load.clients = append(load.clients, client)
		r.dialers = append(r.dialers, dialer{client.Paths, routes})
		for range callersPerClient {
			load.callers = append(load.callers, &rpcCaller{client: client, id: uint32(len(load.callers))})
		}
	}
	return nil
}

// call makes calls until the soakRun stops. Their sizes are even on a log scale, from one frame to several.
func (r *soakRun) call(ctx context.Context, c *rpcCaller, random *rand.Rand) error {
	const scales = 18
	request, into := make([]byte, check.MinRecord+1<<scales), make([]byte, check.MinRecord+1<<scales)
	for seq := uint64(0); !r.stopping.Load(); seq++ {
		size := check.MinRecord + random.IntN(2<<random.IntN(scales))
		check.Fill(request[:size], c.id, seq)
		call := rpc.Call{Proc: echoProc, Data: request[:size], Into: into[:size]}
		if err := c.client.Do(ctx, &call); err != nil {
			return err
		}
		if !bytes.Equal(call.ResultData, request[:size]) {
			return fmt.Errorf("data was lost, repeated or corrupted: the reply to call %d, of %d bytes", seq, size)
		}
		c.verified += uint64(size)
		c.answered.steps.Inc()
		r.nap(random)
	}
	return nil
}

// verify returns the number of calls answered, and an error unless each ran exactly once.
func (load *rpcLoad) verify() (calls uint64, _ error) {
	for _, c := range load.callers {
		calls += c.answered.steps.Load()
	}
	if tally := load.ledger.Tally(); tally != (check.Tally{Good: calls}) {
		return calls, fmt.Errorf("%d calls were answered, and the server ran %+v", calls, tally)
	}
	return calls, nil
}

// close returns the counters of both sides, with the reconnects counted once.
func (load *rpcLoad) close() (sum stack.Counters, err error) {
	for _, client := range load.clients {
		err = errors.Join(err, client.Close())
		sum = sum.Plus(stack.RPCCounters(client.Stats()))
	}
	if load.server != nil {
		err = errors.Join(err, load.server.Close())
		stats := load.server.Stats()
		sum = sum.Plus(stack.Counters{DrainTime: stats.DrainTime, DrainTimeouts: stats.DrainTimeouts})
	}
	return sum, err
}
