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

// This file handles a change of the process's user or group; openerThreads explains the kernel's rule.
// It affects librdmacm, and posts to software devices. The rest of libibverbs uses ioctl, to which the
// rule does not apply.

// credentialsChanged is set once the kernel has refused a thread for its credentials.
var credentialsChanged atomic.Bool

var (
	// errChannelLost is an ErrDeviceGone because the remedy is the same: to listen or connect again.
	errChannelLost = fmt.Errorf("%w: the process changed its user or group, which ends its RDMA listeners and connections",
		verbs.ErrDeviceGone)
	errPostsRefused = errors.New("the kernel refuses a software device's work from a process that has changed its user or group; " +
		"start the program as its final user, as systemd's User= does")
)

// checkCredentials fails for a software device after a change of credentials, since a post would then
// succeed on some threads and fail on others.
func (t traits) checkCredentials(name string) error {
	if t.inKernel && credentialsChanged.Load() {
		return fmt.Errorf("%w is usable: %s: %w", verbs.ErrNoDevice, name, errPostsRefused)
	}
	return nil
}

// checkCredentialsOn is checkCredentials for an adapter that has no device value yet.
func checkCredentialsOn(context *C.struct_ibv_context) error {
	var attr C.struct_ibv_device_attr
	if !credentialsChanged.Load() || C.x_ibv_query_device(context, &attr) != 0 {
		return nil
	}
	a := describe(context.device)
	return traitsOf(uint32(attr.vendor_id), a.iwarp).checkCredentials(a.name)
}
