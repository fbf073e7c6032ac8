//go:build linux && cgo

package ibv

/*
#cgo LDFLAGS: -ldl
#include <stdlib.h>
#include "shim.h"
*/
import "C"

import (
	"errors"
	"fmt"
	"math/bits"
	"sync"
	"syscall"
	"unsafe"

	"github.com/goxprt/xprt/verbs"
)

// load loads the libraries once. It must succeed before any other call into C.
var load = sync.OnceValue(func() error { return loadLibraries("libibverbs.so.1", "librdmacm.so.1") })

func loadLibraries(verbsName, cmName string) error {
	if bits.UintSize != 64 {
		return fmt.Errorf("%w in a 32-bit program; build it for a 64-bit architecture", verbs.ErrUnsupported)
	}
	v, cm := C.CString(verbsName), C.CString(cmName)
	defer C.free(unsafe.Pointer(v))
	defer C.free(unsafe.Pointer(cm))
	var why [512]C.char
	if C.xprt_load(v, cm, &why[0], C.size_t(len(why))) != 0 {
		return fmt.Errorf("%w: %s; install rdma-core (apt-get install libibverbs1 librdmacm1 ibverbs-providers, "+
			"or dnf install libibverbs librdmacm) and restart the program", verbs.ErrUnsupported, C.GoString(&why[0]))
	}
	return nil
}

// verbsErr converts the result of a libibverbs call, which is an errno of either sign.
func verbsErr(rc C.int) error {
	if rc == 0 {
		return nil
	}
	return syscall.Errno(max(rc, -rc))
}

// cmErr converts the result of a librdmacm call, whose errno means something only after a failure.
func cmErr(rc C.int, errno error) error {
	if rc == 0 {
		return nil
	}
	return cause(errno)
}

// cause returns the errno of a call that failed, which a driver may have left unset.
func cause(errno error) error {
	if errno == nil {
		return errors.New("the driver gave no reason")
	}
	return errno
}
