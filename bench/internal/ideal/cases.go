package ideal

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"time"

	"github.com/goxprt/xprt/bench/internal/meter"
	"github.com/goxprt/xprt/bench/internal/stack"
	"github.com/goxprt/xprt/transport"
)

// check compares as much as the stand-in is sure to have copied.
func check(got, want []byte) error {
	n := min(len(want), small)
	if len(got) != len(want) || !bytes.Equal(got[:n], want[:n]) {
		return errors.New("the data arrived changed")
	}
	return nil
}

// withPair runs f on the two ends of a new Conn.
func withPair(spec stack.Spec, f func(client, server net.Conn) (meter.Cost, error)) (meter.Cost, error) {
	cfg, err := spec.Config(nil)
	if err != nil {
		return meter.Cost{}, err
	}
	ln, err := transport.Listen(spec.Addr, cfg)
	if err != nil {
		return meter.Cost{}, err
	}
	defer ln.Close()
	client, err := transport.Dial(context.Background(), ln.URL(), cfg)
	if err != nil {
		return meter.Cost{}, err
	}
	defer client.Close()
	server, err := ln.Accept()
	if err != nil {
		return meter.Cost{}, err
	}
	defer server.Close()
	return f(client, server)
}

func pass(from, to net.Conn, out, in []byte) error {
	if _, err := from.Write(out); err != nil {
		return err
	}
	_, err := io.ReadFull(to, in)
	return err
}

// lockstep never waits, so its time is all work.
func lockstep(spec stack.Spec, length time.Duration) (meter.Cost, error) {
	return withPair(spec, func(client, server net.Conn) (meter.Cost, error) {
		out, there, back := stack.Payload(small), make([]byte, small), make([]byte, small)
		cost, err := meter.Whole(func() error {
			if err := pass(client, server, out, there); err != nil {
				return err
			}
			return pass(server, client, there, back)
		}).Measure(length)
		return cost, errors.Join(err, check(back, out))
	})
}

// stream writes and reads in turn from one goroutine, and so can time either.
func stream(pick func(write, read time.Duration) time.Duration) run {
	return func(spec stack.Spec, length time.Duration) (meter.Cost, error) {
		return withPair(spec, func(client, server net.Conn) (meter.Cost, error) {
			out, in := stack.Payload(block), make([]byte, block)
			return meter.Batch(func() (counted time.Duration, _ error) {
				began := time.Now()
				var last time.Duration
				for range meter.BatchSize {
					if _, err := client.Write(out); err != nil {
						return 0, err
					}
					written := time.Since(began)
					if _, err := io.ReadFull(server, in); err != nil {
						return 0, err
					}
					read := time.Since(began)
					counted += pick(written-last, read-written)
					last = read
				}
				return counted, check(in, out)
			}).Measure(length)
		})
	}
}

// echoes has one caller, and a server with goroutines of its own.
func echoes(s stack.Stack) run {
	return func(spec stack.Spec, length time.Duration) (meter.Cost, error) {
		spec.Service, spec.Size, spec.Reply = stack.Echo, small, small
		request, buf := stack.Payload(small), make([]byte, small)
		server, err := s.Listen(spec, spec.Handler(nil))
		if err != nil {
			return meter.Cost{}, err
		}
		defer server.Close()
		client, err := s.Dial(context.Background(), server.URL(), spec, nil)
		if err != nil {
			return meter.Cost{}, err
		}
		defer client.Close()
		var reply []byte
		cost, err := meter.Whole(func() (err error) {
			reply, err = client.Call(request, buf)
			return err
		}).Measure(length)
		if err != nil {
			return meter.Cost{}, err
		}
		return cost, check(reply, request)
	}
}
