//go:build linux && cgo

package ibv

// #include "shim.h"
import "C"

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"unsafe"

	"go.uber.org/atomic"
	"golang.org/x/sys/unix"

	"github.com/goxprt/xprt/verbs"
)

// An adapter is what libibverbs says of a device without opening it. Type device is one that is in
// use.
type adapter struct {
	key   deviceKey
	name  string
	iwarp bool
	// managed says that the connection manager serves it. It does not serve EFA or usNIC.
	managed bool
}

func describe(c *C.struct_ibv_device) adapter {
	iwarp := c.transport_type == C.IBV_TRANSPORT_IWARP
	return adapter{
		key:     keyOf(c),
		name:    C.GoString(&c.name[0]),
		iwarp:   iwarp,
		managed: iwarp || c.transport_type == C.IBV_TRANSPORT_IB,
	}
}

// withAdapters calls f with the adapters that are present, which are valid during the call.
func withAdapters(f func(map[deviceKey]*C.struct_ibv_device)) error {
	var n C.int
	list, errno := C.x_ibv_get_device_list(&n)
	if list == nil {
		return cause(errno)
	}
	defer C.x_ibv_free_device_list(list)
	present := map[deviceKey]*C.struct_ibv_device{}
	for _, c := range unsafe.Slice(list, n) {
		present[keyOf(c)] = c
	}
	f(present)
	return nil
}

// listed records whether the library has ever returned an empty list of adapters, and ever a non-empty
// one.
var listed struct{ none, some atomic.Bool }

// listAdapters returns the adapters that are present, sorted by name.
func listAdapters() ([]adapter, error) {
	if !shouldAskLibrary() {
		return nil, nil
	}
	var all []adapter
	err := withAdapters(func(present map[deviceKey]*C.struct_ibv_device) {
		for _, c := range present {
			all = append(all, describe(c))
		}
	})
	if len(all) > 0 {
		listed.some.Store(true)
	} else if !outOfResources(err) {
		listed.none.Store(true)
	}
	slices.SortFunc(all, func(a, b adapter) int { return strings.Compare(a.name, b.name) })
	return all, err
}

// shouldAskLibrary reports whether to have libibverbs search for adapters. On a host without any, each
// search makes the kernel run modprobe, and may print a warning on standard error.
func shouldAskLibrary() bool {
	if listed.some.Load() || (!listed.none.Load() && !libraryWouldWarn()) {
		return true
	}
	return !errors.Is(checkKernelHas(""), errNoDevices)
}

func libraryWouldWarn() bool {
	const tooLow = 32 << 10
	var limit unix.Rlimit
	return os.Geteuid() != 0 && unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) == nil && limit.Cur <= tooLow
}

func libraryListsAny() bool {
	all, _ := listAdapters()
	return len(all) > 0
}

// findAdapters returns the adapters that can make connections, or says why there is none, or none of
// the given name. The library decides; /sys and /dev are read only to explain a failure.
func findAdapters(name string) ([]adapter, error) {
	control.acquire()
	all, err := listAdapters()
	control.release()
	if len(all) > 0 && (name == "" || slices.Contains(namesOf(all), name)) {
		return chooseManaged(all, name)
	}
	absent := checkKernelHas(name)
	switch {
	case len(all) > 0 && absent != nil:
		return nil, noSuchName(name, namesOf(all))
	case absent != nil:
		return nil, absent
	case err == nil:
		err = syscall.ENODEV
	}
	return nil, whyUnusable(err)
}

// chooseManaged drops the adapters that have no connection manager, and fails if that leaves none, or
// none of the given name.
func chooseManaged(all []adapter, name string) ([]adapter, error) {
	managed := slices.DeleteFunc(slices.Clone(all), func(a adapter) bool { return !a.managed })
	if len(managed) > 0 && (name == "" || slices.Contains(namesOf(managed), name)) {
		return managed, nil
	}
	if name == "" {
		name = strings.Join(namesOf(all), ", ")
	}
	return nil, fmt.Errorf("%w is usable: the RDMA connection manager does not serve %s; "+
		"use an InfiniBand, RoCE or iWARP device, or a tcp:// address", verbs.ErrNoDevice, name)
}

func namesOf(adapters []adapter) []string {
	names := make([]string, len(adapters))
	for i, a := range adapters {
		names[i] = a.name
	}
	return names
}

// checkAnyUsable fails if none of the adapters can carry a connection.
func checkAnyUsable(adapters []adapter) error {
	defer control.acquire().release()
	var failure error
	err := withAdapters(func(present map[deviceKey]*C.struct_ibv_device) {
		for _, a := range adapters {
			if failure = checkUsable(present[a.key]); failure == nil {
				return
			}
		}
	})
	if err != nil {
		return whyUnusable(err)
	}
	return failure
}

// checkUsable fails if the adapter cannot carry a connection. c is nil for one that has been removed.
func checkUsable(c *C.struct_ibv_device) error {
	if c == nil {
		return whyUnusable(syscall.ENODEV)
	}
	if a := describe(c); a.key.guid == 0 {
		return fmt.Errorf("%w is usable: %s: %w", verbs.ErrNoDevice, a.name, errNoGUID)
	}
	context, errno := C.x_ibv_open_device(c)
	if context == nil {
		return whyUnusable(cause(errno))
	}
	defer C.x_ibv_close_device(context)
	return checkCredentialsOn(context)
}
