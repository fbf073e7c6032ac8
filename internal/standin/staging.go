//go:build linux && cgo

package standin

/*
#include <dlfcn.h>
#include <stdlib.h>

// The library is never closed, since unloading it would undo the setting.
static void stage(const char *name, int value)
{
	void (*set)(int) = dlsym(dlopen("libibverbs.so.1", RTLD_NOW), name);

	set(value);
}
*/
import "C"

import "unsafe"

func stage(name string, value int) {
	symbol := C.CString("standin_" + name)
	defer C.free(unsafe.Pointer(symbol))
	C.stage(symbol, C.int(value))
}

// UnsetGUID gives the device a node GUID of 0, as an SR-IOV function has at first. Resolving an
// address through it then ends the process, as it does with librdmacm 44.0.
func UnsetGUID() { stage("unset_guid", 1) }

// RefuseCharges makes the next n protection domains or queue pairs fail, as at the limit of an rdma
// cgroup.
func RefuseCharges(n int) { stage("refuse_charges", n) }

// LoseRequests makes the next n connection requests vanish. They are never sent again.
func LoseRequests(n int) { stage("lose_requests", n) }
