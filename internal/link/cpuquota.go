package link

import (
	"io/fs"
	"path"
	"runtime"
	"slices"
	"strconv"
	"strings"
)

// runsOneAtATime reports whether the process has one processor's time at most. A spinner would then
// take it from the work that it waits for. GOMAXPROCS alone does not tell: Go derives at least 2 from a quota.
func runsOneAtATime(root fs.FS) bool { return runtime.GOMAXPROCS(0) < 2 || quotaIsOneCPU(root) }

// quotaIsOneCPU reports whether the process's cgroup, or one above it, allows one CPU or less.
func quotaIsOneCPU(root fs.FS) bool {
	for line := range strings.Lines(readText(root, "proc/self/cgroup")) {
		_, rest, _ := strings.Cut(strings.TrimSpace(line), ":")
		controllers, group, _ := strings.Cut(rest, ":")
		quotaOf := quotaV2
		if slices.Contains(strings.Split(controllers, ","), "cpu") {
			quotaOf = quotaV1
		} else if controllers != "" {
			continue
		}
		// A container may see its own group as the root, and nothing under the name that the kernel gives.
		for group = path.Join("/", group); ; group = path.Dir(group) {
			if withinPeriod(quotaOf(root, group)) {
				return true
			}
			if group == "/" {
				break
			}
		}
	}
	return false
}

func quotaV2(root fs.FS, group string) (quota, period string) {
	quota, period, _ = strings.Cut(readText(root, path.Join("sys/fs/cgroup", group, "cpu.max")), " ")
	return quota, period
}

func quotaV1(root fs.FS, group string) (quota, period string) {
	dir := path.Join("sys/fs/cgroup/cpu", group)
	return readText(root, dir+"/cpu.cfs_quota_us"), readText(root, dir+"/cpu.cfs_period_us")
}

// withinPeriod reports whether quota is a limit, unlike "max" and "-1", and is within period.
func withinPeriod(quota, period string) bool {
	q, err := strconv.ParseUint(quota, 10, 64)
	p, _ := strconv.ParseUint(period, 10, 64)
	return err == nil && q <= p
}

// readText returns "" for a file that cannot be read.
func readText(root fs.FS, name string) string {
	text, _ := fs.ReadFile(root, name)
	return strings.TrimSpace(string(text))
}
