// Package soft is a verbs device in pure Go, over TCP or in memory.
//
// It is as strict as the strictest real device, so that code which works on it works on hardware: a
// queue has exactly the depth asked for and frees an entry only when a completion is polled, every
// key, range and access right is checked, a completion queue overrun is fatal, the accepting side may
// not send first, and objects must be closed in order. A [Personality] adds the traits of particular
// devices.
//
// In memory, a work request runs inside PostSend and its errors are those of InfiniBand. Over TCP,
// as on iWARP, a Send or an RDMA Write completes once its bytes are written; if the peer then refuses
// it, both queue pairs fail and the connection ends. docs/soft-wire.md specifies the bytes.
package soft

import (
	"fmt"
	"syscall"

	"github.com/goxprt/xprt/verbs"
)

var (
	defaultTCP = NewTCP(Personality{})
	defaultMem = NewMem(Personality{})
)

// TCP returns the process-wide provider named "tcp".
func TCP() verbs.Provider { return defaultTCP }

// Mem returns the process-wide provider named "mem", which connects within the process.
func Mem() verbs.Provider { return defaultMem }

// NewTCP returns a provider named "tcp" with a device of its own.
func NewTCP(p Personality) verbs.Provider { return newTCP(p, havePoller) }

// NewMem returns a provider named "mem" with a device and a name space of its own.
func NewMem(p Personality) verbs.Provider {
	return &memProvider{dev: newDevice("mem", p, false), listeners: map[string]*memListener{}}
}

// invalid reports a call that a real device refuses with EINVAL.
func invalid(format string, args ...any) error {
	return fmt.Errorf("soft: %s: %w", fmt.Sprintf(format, args...), syscall.EINVAL)
}

// busy reports a Close out of order.
func busy(what, users string) error {
	return fmt.Errorf("soft: the %s is in use; close its %s first: %w", what, users, syscall.EBUSY)
}

func closed(what string) error { return fmt.Errorf("soft: %s: %w", what, verbs.ErrClosed) }

func needsOwnPort(addr string) error {
	return fmt.Errorf("soft: listen on %q: %w", addr, verbs.ErrNeedsOwnPort)
}

// A pad is one cache line. It separates fields that different cores write, to avoid false sharing.
type pad [64]byte
