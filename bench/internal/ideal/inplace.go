package ideal

import (
	"context"
	"errors"
	"time"

	"github.com/goxprt/xprt/bench/internal/meter"
	"github.com/goxprt/xprt/bench/internal/stack"
	"github.com/goxprt/xprt/transport/rpc"
)

// A transfer fills in a server and a call that move bytes from one user's memory to another's.
type transfer func(mux *rpc.Mux, from, to []byte) rpc.Call

func arguments(mux *rpc.Mux, from, to []byte) rpc.Call {
	mux.Place(stack.Proc, func(context.Context, *rpc.Request, int) (rpc.Placement, error) { return rpc.Placement{Into: to}, nil })
	mux.Handle(stack.Proc, func(_ context.Context, req *rpc.Request, _ *rpc.Reply) error {
		req.Release()
		return nil
	})
	return rpc.Call{Proc: stack.Proc, Data: from}
}

func results(mux *rpc.Mux, from, to []byte) rpc.Call {
	mux.Handle(stack.Proc, func(_ context.Context, _ *rpc.Request, reply *rpc.Reply) error { return reply.Lend(from, nil) })
	return rpc.Call{Proc: stack.Proc, Into: to}
}

// inPlace has one caller, and a registered Go slice at each end.
func inPlace(prepare transfer, size int) run {
	return func(spec stack.Spec, length time.Duration) (cost meter.Cost, err error) {
		from, to := stack.Payload(size), make([]byte, size)
		for _, mem := range [][]byte{from, to} {
			buffer, registerErr := rpc.Register(mem)
			if registerErr != nil {
				return cost, registerErr
			}
			defer func() { err = errors.Join(err, buffer.Close()) }()
		}
		var mux rpc.Mux
		call := prepare(&mux, from, to)
		err = stack.WithRPCPair(spec, &mux, func(client *rpc.Client) (err error) {
			cost, err = meter.Whole(func() error { return client.Do(context.Background(), &call) }).Measure(length)
			return err
		})
		if err != nil {
			return cost, err
		}
		return cost, check(to, from)
	}
}
