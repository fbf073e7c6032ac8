//go:build linux && cgo

package ibv

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/goxprt/xprt/verbs"
)

const (
	sysDevices  = "/sys/class/infiniband"
	deviceFiles = "/dev/infiniband"
)

var errNoDevices = fmt.Errorf("%w on this host; load the adapter's driver, or add a software device with "+
	"`rdma link add rxe0 type rxe netdev INTERFACE`", verbs.ErrNoDevice)

var errNoGUID = errors.New("its node GUID is 0, which librdmacm cannot use; on the host, give the SR-IOV function one with " +
	"`ip link set PF vf N mac MAC`, or on InfiniBand `ip link set PF vf N node_guid GUID`, and bind its driver again")

// checkKernelHas fails if sysfs shows no device, or none of the given name.
func checkKernelHas(name string) error {
	entries, err := os.ReadDir(sysDevices)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("list RDMA devices: %w", err)
	}
	if len(entries) == 0 {
		return errNoDevices
	}
	var names []string
	for _, e := range entries {
		names = append(names, e.Name())
	}
	if name != "" && !slices.Contains(names, name) {
		return noSuchName(name, names)
	}
	return nil
}

func noSuchName(name string, names []string) error {
	return fmt.Errorf("%w is named %q; this host has %s", verbs.ErrNoDevice, name, strings.Join(names, ", "))
}

// whyUnusable explains why the libraries could use no device. errno is all that they said.
func whyUnusable(errno error) error {
	if outOfResources(errno) {
		return fmt.Errorf("open an RDMA device: %w", withCgroupAdvice(errno))
	}
	if err := checkFiles(); err != nil {
		return err
	}
	return fmt.Errorf("%w is usable (%w); install its user-space driver (apt-get install ibverbs-providers)",
		verbs.ErrNoDevice, cause(errno))
}

// checkFiles fails if /sys or /dev lacks something that every device needs.
func checkFiles() error {
	if err := checkKernelHas(""); err != nil {
		return err
	}
	if err := checkFile(filepath.Join(deviceFiles, "rdma_cm"), "rdma_ucm"); err != nil {
		return err
	}
	files, _ := filepath.Glob(filepath.Join(deviceFiles, "uverbs*"))
	if len(files) == 0 {
		files = []string{filepath.Join(deviceFiles, "uverbs0")}
	}
	var err error
	for _, file := range files {
		if err = checkFile(file, "ib_uverbs"); err == nil {
			break
		}
	}
	return err
}

func checkFile(path, module string) error {
	switch err := unix.Faccessat(unix.AT_FDCWD, path, unix.R_OK|unix.W_OK, unix.AT_EACCESS); {
	case err == nil:
		return nil
	case errors.Is(err, fs.ErrNotExist):
		return fmt.Errorf("%w is usable: %s is missing; run `modprobe %s`, or pass %s into the container",
			verbs.ErrNoDevice, path, module, deviceFiles)
	default:
		return fmt.Errorf("%w is usable: %s: %w; run `chmod a+rw %s`", verbs.ErrNoDevice, path, err, path)
	}
}

// outOfResources reports whether err is a shortage in the process, and so says nothing about the
// device or the address.
func outOfResources(err error) bool {
	return errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE) || errors.Is(err, syscall.ENOMEM) ||
		errors.Is(err, syscall.EAGAIN)
}

// withCgroupAdvice explains the errno with which the kernel refuses a context or a verbs object to an rdma cgroup.
func withCgroupAdvice(errno error) error {
	if errors.Is(errno, syscall.EAGAIN) {
		return fmt.Errorf("%w; raise the limit in the cgroup's rdma.max", errno)
	}
	return errno
}

// noDevice explains a failure to find a device that does what, such as "has the address 192.0.2.1".
func noDevice(what string, err error) error {
	if outOfResources(err) {
		return fmt.Errorf("find the device that %s: %w", what, withCgroupAdvice(err))
	}
	if errors.Is(err, errNoGUID) {
		return fmt.Errorf("%w that %s is usable: %w", verbs.ErrNoDevice, what, err)
	}
	// Report a fault in /sys or /dev. An empty /sys counts only if the library lists no device either.
	if unusable := checkFiles(); unusable != nil && (!errors.Is(unusable, errNoDevices) || !libraryListsAny()) {
		return unusable
	}
	return fmt.Errorf("%w %s (%w); use an RDMA interface that is up and has an address (xprt-doctor lists them)",
		verbs.ErrNoDevice, what, err)
}

// lockLimitError explains a failure to pin size bytes. With a limit of 0 the kernel says EPERM.
func lockLimitError(size int) error {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil || limit.Cur == unix.RLIM_INFINITY {
		return fmt.Errorf("register %d bytes: %w, although `ulimit -l` is unlimited", size, syscall.ENOMEM)
	}
	return fmt.Errorf("register %d bytes: %w; raise `ulimit -l`, which allows %d bytes in all", size, syscall.ENOMEM, limit.Cur)
}
