package standin

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
)

var userChanges int

// ChangeUser does to the stand-in what dropping root does to the kernel's RDMA files: each thread gets
// credentials of its own. The process stays the user that it is. See c/credentials.c.
func ChangeUser() error {
	userChanges++
	for done := false; !done; { // a thread may start meanwhile, with its parent's old name
		var err error
		if done, err = renameThreads(fmt.Sprintf("user%d.", userChanges)); err != nil {
			return err
		}
	}
	return errors.Join(syscall.Setgid(os.Getgid()), syscall.Setuid(os.Getuid()))
}

// renameThreads gives each thread a name with the prefix, and reports whether all had one already.
func renameThreads(prefix string) (done bool, err error) {
	const tasks = "/proc/self/task"
	threads, err := os.ReadDir(tasks)
	if err != nil {
		return false, err
	}
	done = true
	for _, thread := range threads {
		file := filepath.Join(tasks, thread.Name(), "comm")
		name, err := os.ReadFile(file)
		if err == nil && !strings.HasPrefix(string(name), prefix) {
			done, err = false, os.WriteFile(file, []byte(prefix+thread.Name()), 0)
		}
		if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, syscall.ESRCH) { // it may have ended
			return false, err
		}
	}
	return done, nil
}
