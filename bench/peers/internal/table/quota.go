package table

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
)

// A cpuQuota is a cgroup whose processes get half a core between them.
type cpuQuota struct{ dir string }

func (q *cpuQuota) create() error {
	parent, file, limit := "/sys/fs/cgroup/cpu", "cpu.cfs_quota_us", "50000" // the default period is 100 ms
	if _, err := os.Stat(filepath.Join(parent, file)); err != nil {
		parent, file, limit = "/sys/fs/cgroup", "cpu.max", "50000 100000"
	}
	dir, err := os.MkdirTemp(parent, "xprt-table")
	if err == nil {
		q.dir = dir
		err = os.WriteFile(filepath.Join(dir, file), []byte(limit), 0)
	}
	if err != nil {
		return fmt.Errorf("a CPU quota needs root, and Linux's cpu controller: %w", err)
	}
	return nil
}

// wrapper returns the words that run a command under the quota.
func (q *cpuQuota) wrapper() ([]string, error) {
	if q.dir == "" {
		return nil, errors.New("the quota was not created")
	}
	return []string{"sh", "-c", `echo $$ >"$0/cgroup.procs" && exec "$@"`, q.dir}, nil
}

func (q *cpuQuota) remove() error {
	if q.dir == "" {
		return nil
	}
	return os.Remove(q.dir)
}
