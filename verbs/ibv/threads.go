//go:build linux && cgo

package ibv

// #include "threads.h"
import "C"

import (
	"encoding/binary"
	"fmt"
	"runtime/cgo"
	"syscall"

	"golang.org/x/sys/unix"
)

// A threadFamily runs functions with the very credentials of the thread that started it.
//
// The kernel takes commands on an RDMA file only from a thread whose credentials are the same object
// as the opener's (ib_safe_file_access). Threads share one only by inheritance, and setuid gives each
// its own. Go cannot be told which thread a new one is to descend from, so the family is made in C:
// an idle parent, and a child for each function, since some of them wait for others.
type threadFamily struct {
	parent   C.pthread_t
	pipe     [2]int // to the parent
	onChange cgo.Handle
}

// An errand is called on a thread of the family, or with the reason that there is none for it.
type errand func(err error)

//export xprtRunErrand
func xprtRunErrand(handle C.xprt_errand, errno C.int) {
	cgo.Handle(handle).Value().(errand)(verbsErr(errno))
}

// startThreadFamily is called on a locked thread. onChange is called whenever the process's credentials
// may have changed, and must not block.
func startThreadFamily(onChange func()) (*threadFamily, error) {
	f := new(threadFamily)
	if err := unix.Pipe2(f.pipe[:], unix.O_CLOEXEC); err != nil {
		return nil, err
	}
	f.onChange = cgo.NewHandle(errand(func(error) { onChange() }))
	if rc := C.xprt_start_parent(&f.parent, C.int(f.pipe[0]), C.xprt_errand(f.onChange)); rc != 0 {
		f.free()
		return nil, threadError(verbsErr(rc))
	}
	return f, nil
}

// run returns what call returns on a thread of the family.
func (f *threadFamily) run(call func() error) error {
	result := make(chan error, 1)
	handle := cgo.NewHandle(errand(func(err error) {
		if err != nil {
			result <- threadError(err)
			return
		}
		result <- call()
	}))
	defer handle.Delete()
	f.send(handle)
	return <-result
}

// send cannot fail: the pipe is open, and takes so small a write whole.
func (f *threadFamily) send(handle cgo.Handle) {
	_, _ = unix.Write(f.pipe[1], binary.NativeEndian.AppendUint64(nil, uint64(handle)))
}

// threadError does not wrap its cause: that is EAGAIN, which elsewhere means "no event" or an rdma cgroup's limit.
func threadError(cause error) error {
	return fmt.Errorf("start a thread (%s): %w; raise `ulimit -u` or the cgroup's pids.max", cause.Error(), syscall.ENOMEM)
}

// close follows the last run, and returns once onChange can be called no more.
func (f *threadFamily) close() {
	f.send(0)
	C.xprt_join_parent(f.parent)
	f.free()
}

func (f *threadFamily) free() {
	_ = unix.Close(f.pipe[0])
	_ = unix.Close(f.pipe[1])
	f.onChange.Delete()
}
