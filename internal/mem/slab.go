// Package mem maps memory outside the Go heap, registers it, and keeps the process within its
// budget of pinned memory.
package mem

import (
	"errors"
	"fmt"
	"os"
	"syscall"
	"unsafe"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/verbs"
)

// HugePage is the usual size of a transparent huge page.
const HugePage = 2 << 20

var registered atomic.Int64

// Registered returns the bytes in all open slabs of the process, pinned or not.
func Registered() int64 { return registered.Load() }

// A Source makes slabs for one protection domain.
type Source struct {
	PD     verbs.PD
	Budget *Budget // nil if the device pins nothing
}

// A Slab is a registration, with the mapping beneath it unless that is the caller's.
type Slab struct {
	verbs.MR
	budget *Budget
	charge int
	mapped bool
}

// New returns a slab of size bytes, or fails at once if the budget has no room.
func (s Source) New(size int, access verbs.Access) (*Slab, error) {
	if err := s.take(size); err != nil {
		return nil, err
	}
	buf, err := Map(size)
	if err != nil {
		if s.Budget != nil {
			s.Budget.Release(size)
		}
		return nil, err
	}
	s.Prepare(buf)
	slab, err := s.register(buf, size, access)
	if err != nil {
		return nil, errors.Join(err, Unmap(buf))
	}
	slab.mapped = true
	return slab, nil
}

// Prepare asks for huge pages under memory from [Map] that is about to be registered, if the device pins it.
// That commits all of it anyway, and the device then has far fewer pages to look up.
func (s Source) Prepare(mapped []byte) {
	if s.Budget != nil && len(mapped) >= HugePage {
		adviseHuge(mapped)
	}
}

// Register is New for the caller's memory, which must stay in place until the slab is closed.
func (s Source) Register(buf []byte, access verbs.Access) (*Slab, error) {
	// Every page that buf touches is pinned.
	charge := len(buf) + int(uintptr(unsafe.Pointer(unsafe.SliceData(buf)))%uintptr(os.Getpagesize()))
	if err := s.take(charge); err != nil {
		return nil, err
	}
	return s.register(buf, charge, access)
}

func (s Source) take(charge int) error {
	if s.Budget == nil {
		return nil
	}
	return s.Budget.Take(charge)
}

// register owns the charge, and returns it on failure.
func (s Source) register(buf []byte, charge int, access verbs.Access) (*Slab, error) {
	mr, err := s.PD.Register(buf, access)
	if err == nil {
		registered.Add(int64(len(buf)))
		return &Slab{MR: mr, budget: s.Budget, charge: charge}, nil
	}
	err = fmt.Errorf("register %d bytes: %w", len(buf), err)
	if s.Budget != nil {
		s.Budget.Release(charge)
		if limit := s.Budget.Limit(); errors.Is(err, syscall.ENOMEM) && limit != Unlimited {
			// The kernel also counts queue rings, and memory pinned by other libraries.
			err = fmt.Errorf("%w: %w", limitError(Pages(charge), limit, limit), err)
		}
	}
	return nil, err
}

// Close deregisters the slab and unmaps its own memory. If the device keeps the registration, the
// memory stays mapped and charged, and Close may be called again.
func (s *Slab) Close() error {
	buf := s.Bytes()
	if err := s.MR.Close(); err != nil {
		return fmt.Errorf("deregister %d bytes: %w", len(buf), err)
	}
	registered.Sub(int64(len(buf)))
	if s.budget != nil {
		s.budget.Release(s.charge)
	}
	if s.mapped {
		// An error would invite a second Close, of a region that is gone. At worst the pages leak.
		_ = Unmap(buf)
	}
	return nil
}
