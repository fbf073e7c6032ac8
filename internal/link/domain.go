package link

import (
	"fmt"
	"io"
	"math"
	"runtime"
	"slices"
	"sync"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/verbs"
)

// A Domain is the part of some [Resources] that is on one device. It lives while it is held: by the Resources, by each
// of its links, and by whoever keeps memory registered in it.
type Domain struct {
	mem.Source // registers memory for the domain's links
	Attr       verbs.DeviceAttr

	resources *Resources
	device    verbs.Device
	shape     Shape
	lowMemory bool
	procs     int32 // GOMAXPROCS when the domain was made
	maxCQs    int
	stretch   time.Duration // the factor by which spins and leases are longer on this device

	holds         atomic.Int32
	epochs        atomic.Uint32 // unique within the domain, since QP numbers are reused
	draining      atomic.Int32  // links that have failed and still have their buffers
	raisedLastWQE atomic.Bool   // the device has raised Last WQE Reached at least once
	oneProcessor  atomic.Bool   // a spinner would keep it from the work that it waits for; read again every second
	err           atomic.Error  // why the domain takes no more links
	dead          atomic.Bool   // nothing more will complete

	// alloc serialises calls that create or free resources. Handlers never take it, and ticks never
	// wait for it.
	alloc sync.Mutex
	zeros verbs.SendWR // a Send of MaxZeros bytes that nobody writes; set before the first link

	// What links borrow.
	largeSends, ownReceives, sharedReceives *bufferPool
	sends                                   mem.Quota // limits the send contexts

	mu        sync.Mutex
	groups    []*cqGroup // the first is for links with their own receives
	freeLists [2]freeList
	recycled  chan struct{} // closed and replaced when a link's buffers come back
	extension Extension

	wake chan struct{} // maintain has work before its next tick
	stop chan struct{}
	exit chan struct{}
}

// An Extension is a protocol's own resources in a domain.
type Extension interface {
	// Trim is called about once a second, to free what has been idle.
	Trim()
	// Close is called after the domain's last hold, before its protection domain goes.
	io.Closer
}

func newDomain(r *Resources, dev verbs.Device) (*Domain, error) {
	attr := dev.Attr()
	if MaxDepth(attr) <= MinCredits {
		return nil, fmt.Errorf("device %s has queues of %d work requests; at least %d are needed",
			attr.Name, attr.MaxQPWR, MinCredits+2)
	}
	pd, err := dev.AllocPD()
	if err != nil {
		return nil, fmt.Errorf("allocate a protection domain on %s: %w", attr.Name, err)
	}
	d := &Domain{
		Source: mem.Source{PD: pd}, Attr: attr,
		resources: r, device: dev, shape: r.cfg.shape(attr), lowMemory: lowMemory(attr),
		procs: int32(runtime.GOMAXPROCS(0)), maxCQs: r.cfg.maxCQs(attr), stretch: 1, groups: []*cqGroup{{}},
		recycled: make(chan struct{}), wake: make(chan struct{}, 1), stop: make(chan struct{}), exit: make(chan struct{}),
	}
	if attr.Pinned {
		d.Budget = mem.Process
	}
	if attr.InKernel {
		d.stretch = kernelStretch
	}
	d.holds.Store(1)
	d.oneProcessor.Store(d.procs < 2)
	sizeWakeCounters(d.procs)
	d.initBorrowing()
	go d.maintain()
	return d, nil
}

// Hold adds a hold to a domain that is held.
func (d *Domain) Hold() { d.holds.Inc() }

// TryHold adds a hold, unless the domain has been freed.
func (d *Domain) TryHold() bool {
	for n := d.holds.Load(); n > 0; n = d.holds.Load() {
		if d.holds.CompareAndSwap(n, n+1) {
			return true
		}
	}
	return false
}

// Release ends a hold. The last frees the domain, so it is not for handlers or Trim.
func (d *Domain) Release() {
	if d.holds.Dec() == 0 {
		d.close()
	}
}

// ReleaseSoon is Release for those who must not block: it leaves the freeing to a goroutine.
func (d *Domain) ReleaseSoon() {
	if d.holds.Dec() == 0 {
		go d.close()
	}
}

// Extend returns the domain's extension, which the first call makes. The caller holds the domain.
// create must not block.
func (d *Domain) Extend(create func(*Domain) Extension) Extension {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.extension == nil {
		d.extension = create(d)
	}
	return d.extension
}

// fail retires a domain whose device or CQ no longer works, so that its drains do not wait.
func (d *Domain) fail(err error) {
	d.dead.Store(true)
	d.retire(err)
}

// retire has maintain fail every link; they reconnect on a new domain. It does not block.
func (d *Domain) retire(err error) {
	if d.err.CompareAndSwap(nil, err) {
		Wake(d.wake)
	}
}

// maintain runs the domain's one ticker for all its links, and does the work that handlers may not block for.
func (d *Domain) maintain() {
	defer close(d.exit)
	ticker := time.NewTicker(d.resources.cfg.tick())
	defer ticker.Stop()
	dropped, trimmed := false, time.Now()
	for {
		select {
		case <-d.stop:
			return
		case <-d.wake:
		case now := <-ticker.C:
			d.eachLink(func(l *Link) {
				l.tick()
				l.collectLocked()
			})
			if now.Sub(trimmed) > 900*time.Millisecond {
				trimmed = now
				d.trim()
				d.oneProcessor.Store(runtime.GOMAXPROCS(0) < 2)
			}
		}
		for _, p := range d.bufferPools() { // at a tick too, since alloc may have been busy at the wake-up
			p.replenish()
		}
		if err := d.err.Load(); err != nil && !dropped {
			dropped = true
			d.eachLink(func(l *Link) {
				l.Fail(err)
				Wake(l.progress)
			})
			go d.resources.drop(d) // may be the last hold, whose release waits for this goroutine
		}
	}
}

func (d *Domain) bufferPools() [3]*bufferPool {
	return [3]*bufferPool{d.largeSends, d.ownReceives, d.sharedReceives}
}

func (d *Domain) initBorrowing() {
	s := d.shape
	slabs, size := largeSendSlabs(s, d.lowMemory)
	d.largeSends = d.newBufferPool(s.LargeSendSize, size, 1+slabs, 0)
	// Quotas bound the other two.
	d.ownReceives = d.newBufferPool(s.RecvSize, wholeHugePages(s.RecvSize), math.MaxInt, verbs.AccessLocalWrite)
	shared := s.onSRQ().RecvSize
	d.sharedReceives = d.newBufferPool(shared, d.sharedSlabBuffers()*shared, math.MaxInt, verbs.AccessLocalWrite)
	d.groups[0].receives.Limit, d.sends.Limit = s.quotas(d.Attr)
}

// targetCQs returns how many CQs the links of each kind spread over.
func (d *Domain) targetCQs() int { return min(int(d.procs), d.maxCQs) }

// firstRoom returns the entries for links in each of the first CQs. A private domain's have room for a link
// and its successor.
func (d *Domain) firstRoom(entries int) int {
	if d.resources.cfg.Private {
		return 2 * entries
	}
	return max(firstRoom, entries)
}

// eachLink calls f for every link, under its poller's lock.
func (d *Domain) eachLink(f func(*Link)) {
	var pollers []*poller
	d.mu.Lock()
	for _, g := range d.groups {
		pollers = append(pollers, g.pollers...)
	}
	d.mu.Unlock()
	for _, p := range pollers {
		p.mu.Lock()
		for _, l := range p.links {
			f(l)
		}
		p.mu.Unlock()
	}
}

func (d *Domain) trim() {
	d.mu.Lock()
	groups, extension := slices.Clone(d.groups[1:]), d.extension
	d.mu.Unlock()
	for _, g := range groups {
		if err := g.pool.Recover(); err != nil {
			d.retire(err)
		}
	}
	d.trimBuffers(0)
	for _, p := range d.bufferPools() {
		p.trim()
	}
	if extension != nil {
		extension.Trim()
	}
}

// close runs when every QP is gone. What the device will not let go of stays mapped: that is a
// leak, which the registered-bytes figure shows, but never a use after free.
func (d *Domain) close() {
	close(d.stop)
	<-d.exit
	srqsClosed := true
	for _, g := range d.groups {
		srqsClosed = g.close() && srqsClosed
	}
	if srqsClosed {
		closeSlabs(d.sharedReceives.slabs)
	}
	if d.extension != nil {
		_ = d.extension.Close()
	}
	for i := range d.freeLists {
		for _, bufs := range d.freeLists[i].free {
			bufs.close()
		}
	}
	closeSlabs(d.largeSends.slabs)
	closeSlabs(d.ownReceives.slabs)
	_ = CloseHard(d.PD)
}

func closeSlabs(slabs []*mem.Slab) {
	for _, s := range slabs {
		_ = CloseHard(s)
	}
}
