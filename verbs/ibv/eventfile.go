//go:build linux && cgo

package ibv

import (
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// An eventFile lets one goroutine at a time wait in the netpoller for the events of a descriptor
// that a library owns.
type eventFile struct {
	file  *os.File // a duplicate, so that Go and the library each close their own
	raw   syscall.RawConn
	fetch func() error
	try   func(uintptr) bool // f.attempt, bound once so that next does not allocate
	err   error              // of the last fetch
}

// newEventFile makes fd non-blocking. fetch takes one event from it, or returns an errno.
func newEventFile(fd int, fetch func() error) (*eventFile, error) {
	if err := unix.SetNonblock(fd, true); err != nil {
		return nil, fmt.Errorf("make an event descriptor non-blocking: %w", err)
	}
	dup, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("duplicate an event descriptor: %w", err)
	}
	f := &eventFile{file: os.NewFile(uintptr(dup), "rdma events"), fetch: fetch}
	f.try = f.attempt
	if f.raw, err = f.file.SyscallConn(); err == nil {
		// This fails if the netpoller refused the descriptor.
		err = f.file.SetReadDeadline(time.Time{})
	}
	if err != nil {
		_ = f.file.Close()
		return nil, fmt.Errorf("poll an event descriptor: %w", err)
	}
	return f, nil
}

// next waits until fetch has taken an event. It fails with an errno if fetch does, and with some
// other error after interrupt or close, or when the kernel has revoked the descriptor.
func (f *eventFile) next() error {
	if err := f.raw.Read(f.try); err != nil {
		return err
	}
	return f.err
}

func (f *eventFile) attempt(uintptr) (done bool) {
	for {
		if f.err = f.fetch(); !errors.Is(f.err, syscall.EINTR) {
			return !errors.Is(f.err, syscall.EAGAIN)
		}
	}
}

// interrupt makes next fail from now on, without waiting for it.
func (f *eventFile) interrupt() { _ = f.file.SetReadDeadline(time.Unix(0, 1)) }

// resume undoes interrupt.
func (f *eventFile) resume() { _ = f.file.SetReadDeadline(time.Time{}) }

// close makes next fail, and returns once fetch can run no more.
func (f *eventFile) close() { _ = f.file.Close() }
