// Package mem maps memory outside the Go heap, registers it, and keeps the process within its
// budget of pinned memory.
package mem

import (
	"context"
	"errors"
	"fmt"
	"syscall"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/verbs"
)

var registered atomic.Int64

// Registered returns the bytes in all open slabs of the process, pinned or not.
func Registered() int64 { return registered.Load() }

// A Source makes slabs for one protection domain.
type Source struct {
	PD     verbs.PD
	Budget *Budget // nil if the device pins nothing
}

// A Slab is a mapping with its registration.
type Slab struct {
	verbs.MR
	budget *Budget
}

// New returns a slab of size bytes, or fails at once if the budget has no room.
func (s Source) New(size int, access verbs.Access) (*Slab, error) {
	if s.Budget != nil {
		if err := s.Budget.Take(size); err != nil {
			return nil, err
		}
	}
	return s.register(size, access)
}

// Wait is New, but waits for room in the budget.
func (s Source) Wait(ctx context.Context, size int, access verbs.Access) (*Slab, error) {
	if s.Budget != nil {
		if err := s.Budget.Wait(ctx, size); err != nil {
			return nil, err
		}
	}
	return s.register(size, access)
}

// register owns the charge for size, and returns it on failure.
func (s Source) register(size int, access verbs.Access) (*Slab, error) {
	buf, err := Map(size)
	if err == nil {
		var mr verbs.MR
		if mr, err = s.PD.Register(buf, access); err == nil {
			registered.Add(int64(size))
			return &Slab{MR: mr, budget: s.Budget}, nil
		}
		err = errors.Join(fmt.Errorf("register %d bytes: %w", size, err), Unmap(buf))
	}
	if s.Budget != nil {
		s.Budget.Release(size)
		if errors.Is(err, syscall.ENOMEM) && s.Budget.Limit() != Unlimited {
			// The kernel also counts queue rings, and memory pinned by other libraries.
			err = fmt.Errorf("%w: %w", limitError(Pages(size), s.Budget.Limit(), s.Budget.Limit()), err)
		}
	}
	return nil, err
}

// Close deregisters and unmaps the slab. If the device keeps the registration, the memory stays
// mapped and charged, and Close may be called again.
func (s *Slab) Close() error {
	buf := s.Bytes()
	if err := s.MR.Close(); err != nil {
		return fmt.Errorf("deregister %d bytes: %w", len(buf), err)
	}
	registered.Sub(int64(len(buf)))
	if s.budget != nil {
		s.budget.Release(len(buf))
	}
	return Unmap(buf)
}
