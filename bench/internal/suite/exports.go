package suite

import (
	"context"
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"sync"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/bench/internal/meter"
	"github.com/goxprt/xprt/bench/internal/stack"
	"github.com/goxprt/xprt/transport/rpc"
)

// An ExportsReport is the result of exports.
type ExportsReport struct {
	Machine string `json:"machine"`
	Exports int    `json:"exports"`
	Buffer  int64  `json:"buffer_bytes"`

	Cycle  meter.Cost `json:"cycle"`   // one more export, its first read and its Close
	Again  meter.Cost `json:"again"`   // a read of the export that was read last
	InTurn meter.Cost `json:"in_turn"` // a read of the one that was read longest ago
}

const (
	// exportSize is small, so that no copy hides the cost of the bookkeeping.
	exportSize = 64
	// warmReads is more than the keys that a client holds on a link.
	warmReads = 5000
)

// An exportsCommand runs "bench exports", with both ends in this process. Its exports are spread evenly over one Buffer, and each starts with its number.
type exportsCommand struct {
	spec       stack.Spec
	count, mib int
	duration   time.Duration

	client    *rpc.Client
	peer      *rpc.Peer
	mem, into []byte
}

func defineExports(p *Program, fs *flag.FlagSet) func() error {
	e := new(exportsCommand)
	declare(fs, &e.spec.Addr, "addr", "mem://exports", "`address` at which the server, in this process, listens", address)
	declare(fs, &e.count, "exports", "100", "`number` of exports that stay open", count(1, 1_000_000))
	declare(fs, &e.mib, "buffer", "8", "`MiB` of the Buffer that they lie in", count(1, 1<<20))
	declare(fs, &e.duration, "duration", "100ms", "`time` of each measurement, after a warm-up of a quarter of it", durationAtLeast(time.Millisecond))
	asJSON := fs.Bool("json", false, "print the results as JSON")
	return func() error {
		r := ExportsReport{Machine: Machine(), Exports: e.count, Buffer: int64(e.mib) << 20}
		if int64(e.count)*exportSize > r.Buffer {
			return usagef("%d exports of %d B need a larger -buffer", e.count, exportSize)
		}
		if err := e.run(&r); err != nil {
			return err
		}
		if *asJSON {
			return WriteJSON(p.Out, r)
		}
		p.setting("machine", r.Machine)
		p.setting("addr", e.spec.Addr)
		name := fmt.Sprintf("Exports/exports=%d/buffer=%d/case=", r.Exports, r.Buffer)
		p.printCost(name+"cycle", r.Cycle)
		p.printCost(name+"again", r.Again)
		p.printCost(name+"in-turn", r.InTurn)
		return nil
	}
}

func (e *exportsCommand) run(r *ExportsReport) (err error) {
	store, err := rpc.NewBuffer(int(r.Buffer))
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, store.Close()) }()
	into, err := rpc.NewBuffer(exportSize)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, into.Close()) }()
	e.mem, e.into = store.Bytes(), into.Bytes()[:exportSize]

	var mux rpc.Mux
	peers := make(chan *rpc.Peer, 1)
	mux.Handle(stack.Proc, func(_ context.Context, req *rpc.Request, _ *rpc.Reply) error {
		peers <- req.Peer
		return nil
	})
	return stack.WithRPCPair(e.spec, &mux, func(client *rpc.Client) error {
		if err := client.Do(context.Background(), &rpc.Call{Proc: stack.Proc}); err != nil {
			return err
		}
		e.client, e.peer = client, <-peers
		return e.measure(r)
	})
}

func (e *exportsCommand) measure(r *ExportsReport) (err error) {
	handles := make([][]byte, e.count)
	for i := range handles {
		export, err := e.open(i) // it ends with the client
		if err != nil {
			return err
		}
		handles[i] = export.Handle()
	}
	for i := max(e.count-warmReads, 0); i < e.count; i++ {
		if err := e.read(handles[i], i); err != nil {
			return err
		}
	}
	turn := 0
	inTurn := func() error {
		turn = (turn + 1) % e.count
		return e.read(handles[turn], turn)
	}
	if r.InTurn, err = meter.Whole(inTurn).Measure(e.duration); err != nil {
		return err
	}
	if r.Again, err = meter.Whole(func() error { return e.read(handles[0], 0) }).Measure(e.duration); err != nil {
		return err
	}
	r.Cycle, err = e.cycles()
	return err
}

// cycles closes each export while the next is read. A client that has just fallen idle takes a
// millisecond or two to notice a recall, and that wait would be all that showed.
func (e *exportsCommand) cycles() (meter.Cost, error) {
	var closing sync.WaitGroup
	var closeErr atomic.Error
	last := e.count - 1
	cost, err := meter.Whole(func() error {
		export, err := e.open(last)
		if err != nil {
			return err
		}
		defer closing.Go(func() {
			if err := export.Close(); err != nil {
				closeErr.Store(err)
			}
		})
		return e.read(export.Handle(), last)
	}).Measure(e.duration)
	closing.Wait()
	return cost, errors.Join(err, closeErr.Load())
}

// open exports range i.
func (e *exportsCommand) open(i int) (*rpc.Export, error) {
	mem := e.mem[i*(len(e.mem)/e.count):][:exportSize]
	binary.LittleEndian.PutUint64(mem, uint64(i)+1)
	return e.peer.Export(mem, rpc.ReadOnly)
}

func (e *exportsCommand) read(handle []byte, i int) error {
	clear(e.into)
	if err := e.client.ReadAt(context.Background(), handle, e.into, 0); err != nil {
		return err
	}
	if binary.LittleEndian.Uint64(e.into) != uint64(i)+1 {
		return fmt.Errorf("export %d gave the wrong bytes", i)
	}
	return nil
}
