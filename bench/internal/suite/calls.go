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

// A switchboard is the RPC side of a churn: a server that enters each call in a ledger, and its clients.
type switchboard struct {
	server  *rpc.Server
	clients []*rpc.Client
	lines   []*line
	ledger  check.Ledger
}

// A line is one caller, who makes a call at a time.
type line struct {
	client   *rpc.Client
	id       uint32
	answered progress
	verified uint64 // bytes
}

func (c *churn) openSwitchboard(cfg *transport.Config, clients int) (err error) {
	b := &c.board
	var mux rpc.Mux
	mux.Handle(echoProc, func(_ context.Context, req *rpc.Request, reply *rpc.Reply) error {
		req.Release()
		record, _, err := rpc.Opaque(req.Args)
		if err != nil {
			return err
		}
		b.ledger.See(record)
		return reply.WriteData(record)
	})
	addr := stack.Spec{Addr: c.addr}
	if addr.Scheme() == "mem" {
		addr.Addr += "-rpc"
	} else {
		addr = addr.At(0)
	}
	if b.server, err = rpc.Listen(addr.Addr, &mux, &rpc.Config{Transport: cfg}); err != nil {
		return err
	}
	routes, err := c.fabric.Routes(b.server.URL())
	if err != nil {
		return err
	}
	for i := range clients {
		ctx, cancel := context.WithTimeout(context.Background(), c.patience)
		client, err := rpc.Dial(ctx, routes[0], &rpc.Config{Transport: c.dialConfig(cfg, routes, i), Links: c.links})
		cancel()
		if err != nil {
			return err
		}
		b.clients = append(b.clients, client)
		c.travellers = append(c.travellers, traveller{client.Paths, routes})
		for range callersPerClient {
			b.lines = append(b.lines, &line{client: client, id: uint32(len(b.lines))})
		}
	}
	return nil
}

// call makes calls until the churn stops. Their sizes are even on a log scale, from one frame to several.
func (c *churn) call(ctx context.Context, l *line, random *rand.Rand) error {
	const scales = 18
	request, into := make([]byte, check.MinRecord+1<<scales), make([]byte, check.MinRecord+1<<scales)
	for seq := uint64(0); !c.stopping.Load(); seq++ {
		size := check.MinRecord + random.IntN(2<<random.IntN(scales))
		check.Fill(request[:size], l.id, seq)
		call := rpc.Call{Proc: echoProc, Data: request[:size], Into: into[:size]}
		if err := l.client.Do(ctx, &call); err != nil {
			return err
		}
		if !bytes.Equal(call.ResultData, request[:size]) {
			return fmt.Errorf("data was lost, repeated or corrupted: the reply to call %d, of %d bytes", seq, size)
		}
		l.verified += uint64(size)
		l.answered.steps.Inc()
		c.nap(random)
	}
	return nil
}

// judge returns the number of calls answered, and an error unless each ran exactly once.
func (b *switchboard) judge() (calls uint64, _ error) {
	for _, l := range b.lines {
		calls += l.answered.steps.Load()
	}
	if tally := b.ledger.Tally(); tally != (check.Tally{Good: calls}) {
		return calls, fmt.Errorf("%d calls were answered, and the server ran %+v", calls, tally)
	}
	return calls, nil
}

// close returns the counters of both sides, with the reconnects counted once.
func (b *switchboard) close() (sum stack.Counters, err error) {
	for _, client := range b.clients {
		err = errors.Join(err, client.Close())
		sum = sum.Plus(stack.RPCCounters(client.Stats()))
	}
	if b.server != nil {
		err = errors.Join(err, b.server.Close())
		stats := b.server.Stats()
		sum = sum.Plus(stack.Counters{DrainTime: stats.DrainTime, DrainTimeouts: stats.DrainTimeouts})
	}
	return sum, err
}
