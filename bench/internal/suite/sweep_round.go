package suite

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"runtime"
	"time"

	"github.com/goxprt/xprt/bench/internal/meter"
	"github.com/goxprt/xprt/bench/internal/stack"
)

// A round is one timed run of one stack, on a new server and new connections.
type round struct {
	provider   string
	operations uint64
	elapsed    time.Duration
	times      meter.Histogram
	work       meter.Work
	moves      uint64
}

// A caller is one goroutine of a round.
type caller struct {
	client       stack.Client
	request, buf []byte
	// sent counts the bytes sent to a Sink.
	sent uint64

	operations uint64
	times      meter.Histogram
}

func (sw *sweepCommand) round(s stack.Stack, size, concurrency int) (_ *round, err error) {
	spec := sw.spec
	spec.Service, spec.Size, spec.Reply = sw.shape(size)
	clients := concurrency
	if s.Shared && !sw.pool {
		clients = 1
	}
	if sw.dials {
		s = stack.DialPerCall(s, sw.patience)
	}
	f, err := sw.launch(s, spec, sw.idle+clients, nil)
	if err != nil {
		return nil, err
	}
	buffers := s.Arena()
	defer func() {
		_, closeErr := f.close()
		err = errors.Join(err, closeErr, buffers.Close())
	}()
	callers := make([]caller, concurrency)
	for i := range callers {
		c := &callers[i]
		c.client = f.clients[sw.idle+i%clients]
		if c.request, c.buf, err = buffers.ForCaller(spec); err != nil {
			return nil, err
		}
	}
	// want is nil in the timed part, which checks lengths alone.
	drive := func(d time.Duration, want []byte) error {
		began := time.Now()
		return each(concurrency, concurrency, func(i int) error {
			c := &callers[i]
			c.operations, c.times = 0, meter.Histogram{}
			if sw.oneWay {
				return c.stream(began, d)
			}
			return c.call(began, d, want)
		})
	}

	r := &round{provider: f.counters().Provider}
	runtime.GC() // the last stack's garbage is not this one's cost
	return r, sw.withWatchdog(f, 2*sw.duration, func() error {
		if err := drive(sw.duration/4, stack.Payload(spec.Reply)); err != nil {
			return err
		}
		before, err := sw.startingWork()
		if err != nil {
			return err
		}
		began := time.Now()
		if err := drive(sw.duration, nil); err != nil {
			return err
		}
		r.elapsed, r.moves = time.Since(began), f.fabric.Moves().All
		after, err := sw.host.BothSpent()
		r.work = after.Since(before)
		r.work.Allocs = max(r.work.Allocs, 0)
		for i := range callers {
			r.operations += callers[i].operations
			r.times.Merge(&callers[i].times)
		}
		return err
	})
}

// startingWork returns the work so far, plus what the next asking for it will allocate. The first
// time costs more, so that is the difference between the second and the third.
func (h *harness) startingWork() (work meter.Work, err error) {
	var last meter.Work
	for range 3 {
		last = work
		if work, err = h.host.BothSpent(); err != nil {
			return work, err
		}
	}
	work.Allocs += work.Allocs - last.Allocs
	return work, nil
}

// call makes calls until d after began, and at least one. It reads the clock once for each.
func (c *caller) call(began time.Time, d time.Duration, want []byte) error {
	for last := time.Since(began); ; {
		reply, err := c.client.Call(c.request, c.buf)
		if err != nil {
			return err
		}
		if len(reply) != len(c.buf) || want != nil && !bytes.Equal(reply, want) {
			return fmt.Errorf("wrong reply, of %d bytes where %d were due", len(reply), len(c.buf))
		}
		now := time.Since(began)
		c.times.Add(now - last)
		c.operations++
		if last = now; now >= d {
			return nil
		}
	}
}

// stream writes until d after began, and then waits until the server has read it all.
func (c *caller) stream(began time.Time, d time.Duration) error {
	conn := c.client.(stack.Stream).Conn()
	// Reading the clock costs as much as a small write, so of those it times a sample. The stride is
	// odd so as not to keep step with any buffer.
	stride := min(16<<10/len(c.request), 60) | 1
	for now := time.Duration(0); now < d; {
		var last time.Duration
		for i := range stride {
			if i == stride-1 {
				last = time.Since(began)
			}
			if _, err := conn.Write(c.request); err != nil {
				return err
			}
		}
		now = time.Since(began)
		c.times.Add(now - last)
		c.operations += uint64(stride)
	}
	c.sent += c.operations*uint64(len(c.request)) + 1
	count, err := c.client.Call([]byte{stack.Mark}, make([]byte, 8))
	if err != nil {
		return err
	}
	if got := binary.LittleEndian.Uint64(count); got != c.sent {
		return fmt.Errorf("the server read %d bytes of %d", got, c.sent)
	}
	return nil
}
