package transport_test

import (
	"os"
	"os/exec"
	"regexp"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs/soft"
)

// limitLockedMemory runs the test again as a process with the usual ulimit -l and no privilege to
// exceed it. It reports whether this is that process.
func limitLockedMemory(t *testing.T) bool {
	const marker = "XPRT_TEST_MEMLOCK"
	var limit unix.Rlimit
	require.NoError(t, unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit))
	if os.Getenv(marker) != "" {
		if limit.Cur = 8 << 20; limit.Max < limit.Cur {
			t.Skipf("the hard limit on locked memory is %d bytes", limit.Max)
		}
		require.NoError(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &limit))
		return true
	}
	// This path works even if the user may not enter the program's folder.
	cmd := exec.CommandContext(limited(t), "/proc/self/exe", "-test.v", "-test.run=^"+t.Name()+"$")
	cmd.Env, cmd.Dir = append(os.Environ(), marker+"=1", "GOCOVERDIR="), "/"
	if os.Getuid() == 0 {
		// The limit is never lowered here: siw in Linux 6.1 holds root to it, and so the later tests.
		if limit.Max < 8<<20 {
			_ = unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: 8 << 20, Max: 8 << 20}) // else the child skips
		}
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 1000, Gid: 1000}}
	}
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", out)
	if t.Logf("%s", out); regexp.MustCompile(`--- SKIP`).Match(out) {
		t.Skip()
	}
	return false
}

func TestDefaultsFitTheUsualLockedMemoryLimit(t *testing.T) {
	if !limitLockedMemory(t) {
		return
	}
	pinned := memNetwork(soft.Personality{Name: "pinned", Pinned: true})
	each(t, withDevice(pinned), func(t *testing.T, r *rig) {
		capacity, each, err := transport.Capacity(nil)
		require.NoError(t, err)
		assert.GreaterOrEqual(t, capacity, 8)
		assert.LessOrEqual(t, int64(capacity)*each, int64(8<<20))

		r.server.cfg.Sharing = transport.ShareAuto
		r.listen()
		var ends [][2]*transport.Conn
		for {
			var client *transport.Conn
			if client, err = r.tryDial(); err != nil {
				break
			}
			ends = append(ends, [2]*transport.Conn{client, r.accept()})
			require.Less(t, len(ends), 100, "the limit is not applied")
		}
		t.Logf("%d ends fit, and then: %v", 2*len(ends), err)
		assert.GreaterOrEqual(t, 2*len(ends), 8)
		assert.Regexp(t, `\d+ (more )?bytes.*ulimit -l`, err.Error())

		// At the limit, those that fit still work and resume.
		data := noiseBytes(1, 200<<10)
		for n, e := range ends {
			write(t, e[0], data)
			e[n%2].Reconnect()
			expect(t, e[1], data)
			works(t, e[0], e[1])
		}
		r.client.KillLinks()
		for _, e := range ends {
			works(t, e[0], e[1])
		}
		require.NoError(t, ends[0][0].Close())
		r.admitsAgain()
	})
	each(t, withDevice(pinned), func(t *testing.T, r *rig) {
		r.client.cfg.BufferSize = 1 << 20
		r.listen()
		err := r.startDial().wait(t)
		failsWith(t, err, transport.ErrMemoryLimit)
		assert.ErrorContains(t, err, "ulimit -l")
	})
}
