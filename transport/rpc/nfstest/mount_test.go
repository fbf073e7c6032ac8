//go:build linux

package nfstest

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"

	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/transport/rpc"
	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/ibv"
	"github.com/goxprt/xprt/verbs/verbstest"
)

// A saboteur is middleware that drops the link under READs and WRITEs, before they are answered.
type saboteur struct {
	mu      sync.Mutex
	server  *rpc.Server
	left    int
	dropped map[net.Addr]bool // each link has an address value of its own
	seen    int
}

func (s *saboteur) wrap(next rpc.Handler) rpc.Handler {
	return func(ctx context.Context, req *rpc.Request, reply *rpc.Reply) error {
		s.mu.Lock()
		if (req.Procedure == nfsRead || req.Procedure == nfsWrite) && s.left > 0 && !s.dropped[req.Remote] {
			if s.seen++; s.seen%2 == 0 {
				s.dropped[req.Remote] = true
				s.left--
				s.server.Reconnect()
			}
		}
		s.mu.Unlock()
		return next(ctx, req, reply)
	}
}

// during runs f and requires that n links were dropped meanwhile.
func (s *saboteur) during(t *testing.T, n int, f func()) {
	s.mu.Lock()
	s.left = n
	s.mu.Unlock()
	f()
	s.mu.Lock()
	defer s.mu.Unlock()
	require.Zero(t, s.left, "drops still to come")
}

// Positions in the kernel's counters for an RDMA mount, from 0.
const (
	statConnects   = 2
	statBadXIDs    = 7
	statReadChunk  = 10
	statWriteChunk = 11
	statReplyChunk = 12
	statBadReplies = 19
)

// mountStats returns those counters, and requires that the kernel liked every reply.
func mountStats(t *testing.T) (stats []int) {
	all, err := os.ReadFile("/proc/self/mountstats")
	require.NoError(t, err)
	_, line, found := strings.Cut(string(all), "xprt:\trdma ")
	require.True(t, found, "the mount is not on RDMA:\n%s", all)
	line, _, _ = strings.Cut(line, "\n")
	for field := range strings.FieldsSeq(line) {
		n, err := strconv.Atoi(field)
		require.NoError(t, err)
		stats = append(stats, n)
	}
	require.Zero(t, stats[statBadXIDs]+stats[statBadReplies], line)
	return stats
}

func mount(t *testing.T, proto string, port, mountPort int) {
	const options = "vers=3,mountproto=tcp,nolock,soft,timeo=300,retrans=2"
	shell(t, fmt.Sprintf("mount -t nfs -o %s,proto=%s,port=%d,mountport=%d,addr=$IP $IP:/ /mnt", options, proto, port, mountPort))
}

func TestKernelClientAgainstServer(t *testing.T) {
	requireGuest(t)
	files, breaker := new(service), &saboteur{dropped: make(map[net.Addr]bool)}
	mux := files.mux()
	mux.Use(breaker.wrap)
	server, err := rpc.Listen("rdma://"+net.JoinHostPort(*guestIP, "20149"), mux, nil)
	require.NoError(t, err)
	defer server.Close()
	breaker.server = server
	serveMount(t, "20148")

	// mounted runs a subtest on a mount of its own, so that nothing comes from the kernel's cache.
	mounted := func(name string, test func(t *testing.T)) {
		t.Run(name, func(t *testing.T) {
			mount(t, "rdma", 20149, 20148)
			defer shell(t, "umount /mnt")
			test(t)
			mountStats(t)
		})
	}
	const drops = 6 // each way
	big, target := random(1, 16<<20), strings.Repeat("x/", 2000)+"y"
	sizes := []int{0, 1, 3, 3700, 3900, 4097, 1<<20 - 1}
	names := []string{"big", "link"}

	mounted("write", func(t *testing.T) {
		breaker.during(t, drops, func() { require.NoError(t, os.WriteFile("/mnt/big", big, 0o600)) })
		for _, size := range sizes {
			names = append(names, fmt.Sprint("size", size))
			require.NoError(t, os.WriteFile(fmt.Sprint("/mnt/size", size), random(2, size), 0o600))
		}
		require.NoError(t, os.Symlink(target, "/mnt/link"))
		stats := mountStats(t)
		require.Positive(t, stats[statReadChunk])
		require.Greater(t, stats[statConnects], drops)

		files.mu.Lock()
		defer files.mu.Unlock()
		require.Equal(t, sha256.Sum256(big), sha256.Sum256(files.find("big").data))
		for i := range 500 {
			names = append(names, files.add(fmt.Sprint(strings.Repeat("n", i%50), i), typeFile).name)
		}
	})

	mounted("read back", func(t *testing.T) {
		breaker.during(t, drops, func() {
			got, err := os.ReadFile("/mnt/big")
			require.NoError(t, err)
			require.Equal(t, sha256.Sum256(big), sha256.Sum256(got))
		})
		for _, size := range sizes {
			got, err := os.ReadFile(fmt.Sprint("/mnt/size", size))
			require.NoError(t, err)
			require.True(t, bytes.Equal(random(2, size), got), size)
		}
		got, err := os.Readlink("/mnt/link")
		require.NoError(t, err)
		require.Equal(t, target, got)

		entries, err := os.ReadDir("/mnt")
		require.NoError(t, err)
		var listed []string
		for _, e := range entries {
			listed = append(listed, e.Name())
		}
		require.ElementsMatch(t, names, listed)
		stats := mountStats(t)
		require.Positive(t, stats[statWriteChunk])
		require.Positive(t, stats[statReplyChunk])
		require.Greater(t, stats[statConnects], drops)
	})

	mounted("unaligned direct I/O", func(t *testing.T) {
		f, err := os.OpenFile("/mnt/big", os.O_RDWR|syscall.O_DIRECT, 0)
		require.NoError(t, err)
		defer f.Close()
		for _, size := range []int{8190, 300001} {
			data, got := random(3, size+1)[1:], make([]byte, size+8)[3:][:size+2]
			_, err = f.WriteAt(data, 1001)
			require.NoError(t, err)
			copy(big[1001:], data)
			_, err = f.ReadAt(got[:size+1], 1000)
			require.NoError(t, err)
			require.True(t, bytes.Equal(big[1000:][:size+1], got[:size+1]), size)
			require.Zero(t, got[size+1], "padding must not reach the caller")
		}
	})

	stats := server.Stats()
	require.Zero(t, stats.Panics)
	t.Logf("%d calls, %d links dropped", stats.Calls, len(breaker.dropped))
}

func TestKernelClientAgainstServerOnTCP(t *testing.T) {
	requireGuest(t)
	server := serveTCP(t, "20153", new(service).mux())
	serveMount(t, "20152")
	sizes := []int{0, 1, 4097, 16300, 1<<20 - 1, 4 << 20}

	mount(t, "tcp", 20153, 20152)
	for _, size := range sizes {
		assert.NoError(t, os.WriteFile(fmt.Sprint("/mnt/size", size), random(2, size), 0o600))
	}
	shell(t, "grep -q proto=tcp, /proc/mounts && umount /mnt")

	mount(t, "tcp", 20153, 20152) // so that nothing comes from the kernel's cache
	defer shell(t, "umount /mnt")
	for _, size := range sizes {
		got, err := os.ReadFile(fmt.Sprint("/mnt/size", size))
		require.NoError(t, err)
		require.True(t, bytes.Equal(random(2, size), got), size)
	}
	entries, err := os.ReadDir("/mnt")
	require.NoError(t, err)
	require.Len(t, entries, len(sizes))
	require.Zero(t, server.Stats().Panics)
}

func TestIdleKernelClientIgnoresProbes(t *testing.T) {
	requireGuest(t)
	var probes atomic.Int32
	device := verbstest.Inject(ibv.Provider())
	device.SetHook(func(call verbstest.Call) error {
		for _, wr := range call.Sends {
			if wr.Op == verbs.OpWrite && len(wr.Buf) == 0 {
				probes.Inc()
			}
		}
		return nil
	})
	cfg := &rpc.Config{Transport: &transport.Config{Provider: device, KeepAlive: 5 * time.Millisecond, PeerTimeout: time.Minute}}
	server, err := rpc.Listen("rdma://"+net.JoinHostPort(*guestIP, "20151"), new(service).mux(), cfg)
	require.NoError(t, err)
	defer server.Close()
	serveMount(t, "20150")
	mount(t, "rdma", 20151, 20150)
	defer shell(t, "umount /mnt")

	connects, before := mountStats(t)[statConnects], probes.Load()
	require.Eventually(t, func() bool { return probes.Load() > before+20 }, time.Minute, time.Millisecond)
	require.NoError(t, os.WriteFile("/mnt/file", random(1, 9000), 0o600))
	require.Equal(t, connects, mountStats(t)[statConnects])
}
