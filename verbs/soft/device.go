package soft

import (
	"cmp"
	"fmt"
	"sync"
	"syscall"

	"github.com/goxprt/xprt/verbs"
)

const (
	maxInline  = 256
	maxMessage = 1 << 30 // bytes in one work request
	maxQPNum   = 1<<24 - 1
)

type device struct {
	traits Personality
	attr   verbs.DeviceAttr
	polled bool // each CQ has a poller for its sockets
	keys   keyTable

	mu        sync.Mutex
	qpNums    map[uint32]struct{} // in use
	lastQPNum uint32
	freedNums []uint32 // kept only with ReuseQPNums
}

func newDevice(fabric string, p Personality, polled bool) *device {
	d := &device{traits: p, polled: polled, qpNums: map[uint32]struct{}{}}
	d.attr = verbs.DeviceAttr{
		Name:         "soft-" + fabric,
		MaxQPWR:      cmp.Or(p.MaxQPWR, 1<<14),
		MaxCQE:       cmp.Or(p.MaxCQE, 1<<20),
		MaxSRQWR:     cmp.Or(p.MaxSRQWR, 1<<18),
		MaxReadDepth: min(cmp.Or(p.MaxReadDepth, 128), 255),
		Pinned:       p.Pinned,
		Windows:      !p.NoWindows,
		LooseWindows: p.LooseWindows,
		LastWQE:      !p.NoLastWQE && !p.NoSRQ,
		NoLateFlush:  p.LatePosts == LateLost,
		PinnedQueues: p.PinnedQueues,
	}
	if p.Name != "" {
		d.attr.Name += "-" + p.Name
	}
	if p.NoSRQ {
		d.attr.MaxSRQWR = 0
	}
	return d
}

func (d *device) Attr() verbs.DeviceAttr { return d.attr }

func (d *device) AllocPD() (verbs.PD, error) { return &pd{dev: d}, nil }

func (d *device) allocQPNum() (uint32, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if len(d.qpNums) == maxQPNum {
		return 0, fmt.Errorf("soft: all %d queue pairs are in use: %w", maxQPNum, syscall.ENOMEM)
	}
	for {
		var num uint32
		if last := len(d.freedNums) - 1; last >= 0 {
			num, d.freedNums = d.freedNums[last], d.freedNums[:last]
		} else {
			d.lastQPNum = d.lastQPNum%maxQPNum + 1
			num = d.lastQPNum
		}
		if _, used := d.qpNums[num]; !used {
			d.qpNums[num] = struct{}{}
			return num, nil
		}
	}
}

func (d *device) freeQPNum(num uint32) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.qpNums, num)
	if d.traits.ReuseQPNums {
		d.freedNums = append(d.freedNums, num)
	}
}

// A refCount counts the objects that must be closed before its owner can be.
type refCount struct {
	mu     sync.Mutex
	n      int
	closed bool
}

func (r *refCount) add(what string) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed {
		return closed(what)
	}
	r.n++
	return nil
}

func (r *refCount) done() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.n--
}

func (r *refCount) close(what, who string) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case r.closed:
		return closed(what)
	case r.n > 0:
		return busy(what, who)
	}
	r.closed = true
	return nil
}

const pdName = "protection domain"

type pd struct {
	dev   *device
	users refCount
}

func (p *pd) Close() error {
	return p.users.close(pdName, "queue pairs, shared receive queues, windows and regions")
}
