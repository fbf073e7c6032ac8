package link

import "syscall"

// yieldCore lets another thread that is ready on this core run first.
func yieldCore() { _, _, _ = syscall.RawSyscall(syscall.SYS_SCHED_YIELD, 0, 0, 0) }
