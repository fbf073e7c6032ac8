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

// openerThreads runs functions on threads that have the credentials of the thread that opened an RDMA
// file.
//
// The kernel takes commands on such a file only from a thread whose credentials are the same object as
// the opener's (ib_safe_file_access). Threads share that object only by inheritance, and setuid gives
// each its own. Go cannot be told which thread is to create a new one, so the threads are made in C:
// an idle parent, and a child for each function, since some functions wait for others.
type openerThreads struct {
	parent   C.pthread_t
	pipe     [2]int // to the parent
	onChange cgo.Handle
}

// A task is called with nil on a child thread, or else with the reason that none could be started.
type task func(err error)

//export xprtRunTask
func xprtRunTask(handle C.xprt_task, errno C.int) {
	cgo.Handle(handle).Value().(task)(verbsErr(errno))
}

// startOpenerThreads must be called on the locked thread that opened the file. onChange is called
// whenever the process's credentials may have changed, and must not block.
func startOpenerThreads(onChange func()) (*openerThreads, error) {
	t := new(openerThreads)
	if err := unix.Pipe2(t.pipe[:], unix.O_CLOEXEC); err != nil {
		return nil, err
	}
	t.onChange = cgo.NewHandle(task(func(error) { onChange() }))
	if rc := C.xprt_start_parent(&t.parent, C.int(t.pipe[0]), C.xprt_task(t.onChange)); rc != 0 {
		t.free()
		return nil, threadError(verbsErr(rc))
	}
	return t, nil
}

// run calls call on a new child thread, and returns its result.
func (t *openerThreads) run(call func() error) error {
	result := make(chan error, 1)
	handle := cgo.NewHandle(task(func(err error) {
		if err != nil {
			result <- threadError(err)
			return
		}
		result <- call()
	}))
	defer handle.Delete()
	t.send(handle)
	return <-result
}

// send cannot fail: the pipe is open, and takes so small a write whole.
func (t *openerThreads) send(handle cgo.Handle) {
	_, _ = unix.Write(t.pipe[1], binary.NativeEndian.AppendUint64(nil, uint64(handle)))
}

// threadError does not wrap its cause: that is EAGAIN, which elsewhere means "no event" or an rdma cgroup's limit.
func threadError(cause error) error {
	return fmt.Errorf("start a thread (%s): %w; raise `ulimit -u` or the cgroup's pids.max", cause.Error(), syscall.ENOMEM)
}

// close returns once onChange can be called no more. No run may be in progress.
func (t *openerThreads) close() {
	t.send(0)
	C.xprt_join_parent(t.parent)
	t.free()
}

func (t *openerThreads) free() {
	_ = unix.Close(t.pipe[0])
	_ = unix.Close(t.pipe[1])
	t.onChange.Delete()
}
