//go:build linux && cgo

package ibv

// #include "shim.h"
import "C"

import (
	"errors"
	"fmt"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/verbs"
)

// What a process loses when it changes its user or group. See threadFamily for the kernel's rule.
// libibverbs is spared, since it commands the kernel by ioctl.

// credentialsChanged is set once the kernel has refused a thread for its credentials.
var credentialsChanged atomic.Bool

var (
	// errChannelLost is an ErrDeviceGone because the remedy is the same: to listen or connect again.
	errChannelLost = fmt.Errorf("%w: the process changed its user or group, which ends its RDMA listeners and connections",
		verbs.ErrDeviceGone)
	errPostsRefused = errors.New("the kernel refuses a software device's work from a process that has changed its user or group; " +
		"start the program as its final user, as systemd's User= does")
)

// checkCredentials fails for a device on which a post would succeed or not by the thread that makes it.
func (h habits) checkCredentials(name string) error {
	if h.inKernel && credentialsChanged.Load() {
		return fmt.Errorf("%w is usable: %s: %w", verbs.ErrNoDevice, name, errPostsRefused)
	}
	return nil
}

// checkCredentialsOn is checkCredentials for a device that no connection has led to.
func checkCredentialsOn(context *C.struct_ibv_context) error {
	var attr C.struct_ibv_device_attr
	if !credentialsChanged.Load() || C.x_ibv_query_device(context, &attr) != 0 {
		return nil
	}
	a := describe(context.device)
	return habitsOf(uint32(attr.vendor_id), a.iwarp).checkCredentials(a.name)
}
