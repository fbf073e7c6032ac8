//go:build unix && !linux

package child

import "syscall"

// endWithParent covers a paused child, which cannot see its input end: an orphaned process group
// with a stopped member is sent SIGHUP and SIGCONT.
func endWithParent() *syscall.SysProcAttr { return &syscall.SysProcAttr{Setpgid: true} }
