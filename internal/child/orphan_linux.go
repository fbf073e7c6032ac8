package child

import "syscall"

// endWithParent covers a paused child, which cannot see its input end.
func endWithParent() *syscall.SysProcAttr { return &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL} }
