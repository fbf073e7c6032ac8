package link

import (
	"runtime"
	"testing"
	"testing/fstest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/verbs/soft"
)

// cgroupFiles takes the text of /proc/self/cgroup, and pairs of a name under /sys/fs/cgroup and its text.
func cgroupFiles(groups string, pairs ...string) fstest.MapFS {
	files := fstest.MapFS{"proc/self/cgroup": {Data: []byte(groups + "\n")}}
	for i := 0; i < len(pairs); i += 2 {
		files["sys/fs/cgroup/"+pairs[i]] = &fstest.MapFile{Data: []byte(pairs[i+1] + "\n")}
	}
	return files
}

func TestQuotaIsOneCPU(t *testing.T) {
	const v1 = "5:cpuset:/other\n4:cpu,cpuacct:/docker/abc\n0::/"
	for name, c := range map[string]struct {
		files fstest.MapFS
		want  bool
	}{
		"no cgroups":    {fstest.MapFS{}, false},
		"no quota":      {cgroupFiles("0::/", "cpu.max", "max 100000"), false},
		"half":          {cgroupFiles("0::/", "cpu.max", "50000 100000"), true},
		"one":           {cgroupFiles("0::/pod/app", "pod/app/cpu.max", "100000 100000"), true},
		"more":          {cgroupFiles("0::/", "cpu.max", "150000 100000"), false},
		"a parent's":    {cgroupFiles("0::/pod/app", "pod/app/cpu.max", "max 100000", "pod/cpu.max", "1000 100000"), true},
		"a sibling's":   {cgroupFiles("0::/pod/app", "pod/other/cpu.max", "1000 100000"), false},
		"v1, no quota":  {cgroupFiles(v1, "cpu/cpu.cfs_quota_us", "-1", "cpu/cpu.cfs_period_us", "100000"), false},
		"v1, container": {cgroupFiles(v1, "cpu/cpu.cfs_quota_us", "100000", "cpu/cpu.cfs_period_us", "100000"), true},
	} {
		assert.Equal(t, c.want, quotaIsOneCPU(c.files), name)
	}
}

func TestSpinningFollowsTheProcessorsAndTheQuota(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(2))
	spins := func(p *peer) bool {
		p.poller.skip.Store(0)
		return p.poller.worthSpinning()
	}
	connect := func(t *testing.T, quota string) *peer {
		b := newFixture(t, soft.NewMem(soft.Personality{}), "bed", testConfig(ShareNever))
		b.near.root = cgroupFiles("0::/", "cpu.max", quota)
		near, _ := b.connect()
		return near
	}
	t.Run("Quota", func(t *testing.T) { assert.True(t, connect(t, "100000 100000").dom.oneAtATime.Load()) })
	t.Run("Change", func(t *testing.T) {
		p := connect(t, "200000 100000")
		require.Eventually(t, func() bool { return spins(p) }, waitLimit, time.Millisecond)
		runtime.GOMAXPROCS(1)
		require.Eventually(t, func() bool { return !spins(p) }, waitLimit, time.Millisecond)
	})
}
