// Grpc runs gRPC's generated code on xprt. The service is a small replicated store. Writers call its
// three servers through a Pool, while links fail and each server is replaced in turn. The program
// checks that no call fails or runs twice, and that no write is lost.
//
//	grpc [-addr HOST:0]
//
// store.go is the service, written as for any gRPC server. cluster.go connects it to xprt, and is the
// place to start reading.
package main

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"go.uber.org/atomic"

	pb "github.com/goxprt/xprt/examples/grpc/storepb"
	"github.com/goxprt/xprt/transport/rpc"
	"github.com/goxprt/xprt/transport/rpc/xgrpc"
)

const (
	servers          = 3
	writers          = 8
	failuresPerStage = 10
	putsPerFailure   = 25
)

func main() {
	addr := flag.String("addr", "localhost:0", "where each server listens: HOST:0, rdma://HOST:0 or tcp://HOST:0")
	flag.Parse()
	if flag.NArg() > 0 {
		fmt.Fprintf(os.Stderr, "grpc: unexpected argument %q; give the address with -addr\n", flag.Arg(0))
		os.Exit(2)
	}
	if err := demo(*addr, os.Stdout); err != nil {
		fmt.Fprintln(os.Stderr, "grpc:", err)
		os.Exit(1)
	}
}

func demo(addr string, out io.Writer) (err error) {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	defer cancel()
	c := &cluster{addr: addr}
	if c.clients, err = rpc.NewPool(nil, nil); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, c.close()) }()
	for range servers {
		if err := c.add(ctx); err != nil {
			return fmt.Errorf("starting a server, which needs an address with port 0: %w", err)
		}
	}

	w := &workload{store: pb.NewStoreClient(xgrpc.NewClient(c.clients)), progress: make(chan struct{})}
	if err := w.during(ctx, func(ctx context.Context) error { return disturb(ctx, c, w, out) }); err != nil {
		return err
	}
	for _, e := range w.written {
		if err := w.check(ctx, e); err != nil {
			return err
		}
	}
	if ran := c.puts.Load(); ran != int64(len(w.written)) {
		return fmt.Errorf("%d puts were made, and %d ran", len(w.written), ran)
	}
	_, err = fmt.Fprintf(out, "%d puts each ran once and were read back, through %d reconnects and %d restarts; no call failed\n",
		len(w.written), c.clients.Stats().Reconnects, servers)
	return err
}

// disturb breaks links, and replaces each server in turn.
func disturb(ctx context.Context, c *cluster, w *workload, out io.Writer) error {
	for range servers {
		for range failuresPerStage {
			c.breakLinks()
			w.await(ctx, putsPerFailure)
		}
		old := c.nodes[0].server.URL()
		if err := c.replaceOldest(ctx); err != nil {
			return err
		}
		fmt.Fprintf(out, "broke all links %d times, and replaced %s by %s\n", failuresPerStage, old, c.nodes[servers-1].server.URL())
	}
	return nil
}

// A workload puts new keys, and reads each back.
type workload struct {
	store    pb.StoreClient
	progress chan struct{} // gets a value for each put while await is waiting
	keys     atomic.Int64

	mu      sync.Mutex
	written []*pb.Entry
}

// during runs the writers for as long as f runs. It returns the first error of f or of a writer.
func (w *workload) during(ctx context.Context, f func(context.Context) error) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	var done atomic.Bool
	var wg sync.WaitGroup
	for range writers {
		wg.Go(func() {
			for !done.Load() && ctx.Err() == nil {
				if err := w.write(ctx); err != nil {
					fail(err)
				}
			}
		})
	}
	if err := f(ctx); err != nil {
		fail(err)
	}
	done.Store(true)
	wg.Wait()
	return context.Cause(ctx)
}

func (w *workload) write(ctx context.Context) error {
	n := w.keys.Inc()
	e := &pb.Entry{Key: fmt.Sprint("key ", n), Version: 1, Value: bytes.Repeat(fmt.Append(nil, n), int(n%100))}
	if _, err := w.store.Put(ctx, e); err != nil {
		return err
	}
	w.mu.Lock()
	w.written = append(w.written, e)
	w.mu.Unlock()
	select {
	case w.progress <- struct{}{}:
	default:
	}
	return w.check(ctx, e)
}

func (w *workload) check(ctx context.Context, want *pb.Entry) error {
	got, err := w.store.Get(ctx, &pb.Key{Key: want.GetKey()})
	if err == nil && !bytes.Equal(got.GetValue(), want.GetValue()) {
		err = fmt.Errorf("%s has the wrong value", want.GetKey())
	}
	return err
}

// await returns once the given number of further puts have been made.
func (w *workload) await(ctx context.Context, puts int) {
	for range puts {
		select {
		case <-w.progress:
		case <-ctx.Done():
		}
	}
}
