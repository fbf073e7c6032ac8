// Package ibv is the [verbs.Provider] for real RDMA devices (InfiniBand, RoCE and iWARP), on
// libibverbs and librdmacm. It needs rdma-core 28 or later. It has run only on the kernel's software
// devices, Soft-RoCE and siw; xprt-doctor tests it on others.
//
// The libraries are loaded at first use, so a program builds without their headers and starts
// without them. Where they are missing, and in a build without cgo or for a system other than
// 64-bit Linux, the provider's methods fail with [verbs.ErrUnsupported].
//
// Loopback addresses give [verbs.ErrNoDevice]: no RDMA device has one, and the kernel would let a
// listener on 127.0.0.1 take requests from the whole network. To connect within a host, use the
// address of a device's interface.
//
// librdmacm keeps two descriptors for each device that it has used. Everything else that the
// provider opens or starts ends with the last object that needs it.
//
// A change of the process's user or group ends its listeners, with [verbs.ErrDeviceGone], and its
// connections. New ones work on adapters, but not on Soft-RoCE and siw, which then give [verbs.ErrNoDevice].
//
// When a device is removed, the provider replaces those two descriptors with /dev/null, so that the
// device can be added again. That affects every user of librdmacm in the process.
package ibv

import "github.com/goxprt/xprt/verbs"

// Provider returns the process's RDMA provider. It loads and opens nothing until it is used.
func Provider() verbs.Provider { return provider{} }

// provider has no fields because its state, like that of the libraries, belongs to the process.
type provider struct{}

func (provider) Name() string { return "rdma" }
