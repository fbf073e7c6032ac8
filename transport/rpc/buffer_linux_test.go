package rpc

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

const readWrite = unix.PROT_READ | unix.PROT_WRITE

// mapFile maps f at the given size, or anonymous memory if f is nil.
func mapFile(t *testing.T, f *os.File, size, prot, flags int) []byte {
	fd := -1
	if f != nil {
		require.NoError(t, f.Truncate(int64(size)))
		fd = int(f.Fd())
	} else {
		flags |= unix.MAP_ANON
	}
	mem, err := unix.Mmap(fd, 0, size, prot, flags)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, unix.Munmap(mem)) })
	return mem
}

func memoryFile(t *testing.T) *os.File {
	fd, err := unix.MemfdCreate("cache", 0)
	require.NoError(t, err)
	f := os.NewFile(uintptr(fd), "cache")
	t.Cleanup(func() { _ = f.Close() })
	return f
}

// diskFile returns nil if temporary files are in memory.
func diskFile(t *testing.T) *os.File {
	f, err := os.Create(filepath.Join(t.TempDir(), "file"))
	require.NoError(t, err)
	t.Cleanup(func() { _ = f.Close() })
	var fs unix.Statfs_t
	require.NoError(t, unix.Fstatfs(int(f.Fd()), &fs))
	if kind := uint32(fs.Type); kind == unix.TMPFS_MAGIC || kind == unix.RAMFS_MAGIC {
		return nil
	}
	return f
}

func TestEachKindOfMemoryMovesWithoutACopy(t *testing.T) {
	const size = 200000
	each(t, devices(), func(t *testing.T, r *rig) {
		kinds := map[string][]byte{
			"slice":             make([]byte, size+3)[3:],
			"anonymous":         mapFile(t, nil, size, readWrite, unix.MAP_PRIVATE),
			"shared":            mapFile(t, nil, size, readWrite, unix.MAP_SHARED),
			"tmpfs":             mapFile(t, memoryFile(t), size, readWrite, unix.MAP_SHARED),
			"private, any file": mapFile(t, diskFile(t), size, readWrite, unix.MAP_PRIVATE),
		}
		if huge, err := unix.Mmap(-1, 0, 2<<20, readWrite, unix.MAP_SHARED|unix.MAP_ANON|unix.MAP_HUGETLB); err == nil {
			t.Cleanup(func() { require.NoError(t, unix.Munmap(huge)) })
			kinds["huge"] = huge[:size]
		}
		cache := r.register(make([]byte, size))
		r.mux.Place(procTest, func(context.Context, *Request, int) (Placement, error) { return Placement{Into: cache}, nil })
		r.mux.Handle(procTest, func(_ context.Context, req *Request, reply *Reply) error { return reply.Lend(req.Data, nil) })
		c, _ := r.startWithPeer(Config{TrustedPeers: true})
		for name, mem := range kinds {
			b, err := Register(mem)
			require.NoError(t, err, name)
			call := Call{Proc: procTest, Data: append(mem[1:1], pattern(90001)...), Into: mem[size/2:]}
			require.NoError(t, c.Do(r.ctx(), &call), name)
			require.NoError(t, b.Close())
			requireSame(t, pattern(90001), call.ResultData, name)
			require.Zero(t, c.Stats().BulkBytes, "no block was needed")
		}
		require.NoError(t, r.server.Shutdown(r.ctx()))
	})
}

func TestMemoryThatCannotBeRegistered(t *testing.T) {
	refusal := func(mem []byte) error {
		_, err := Register(mem)
		return err
	}
	require.ErrorContains(t, refusal(nil), "empty")
	require.ErrorContains(t, refusal(mapFile(t, nil, 4096, unix.PROT_READ, unix.MAP_PRIVATE)), "read-only")
	page := os.Getpagesize()
	partly := mapFile(t, nil, 2*page, readWrite, unix.MAP_PRIVATE)
	require.NoError(t, unix.Mprotect(partly[page:], unix.PROT_READ))
	require.ErrorContains(t, refusal(partly), "read-only")
	if f := diskFile(t); f != nil {
		require.ErrorContains(t, refusal(mapFile(t, f, 4096, readWrite, unix.MAP_SHARED)), "file on disk")
	}

	mem := make([]byte, 300)
	b, err := Register(mem[100:200])
	require.NoError(t, err)
	for _, overlap := range [][]byte{mem, mem[:101], mem[199:], mem[150:151]} {
		require.ErrorContains(t, refusal(overlap), "overlaps")
	}
	require.NoError(t, b.Close())
	require.ErrorContains(t, b.Close(), "closed already")
}

const asExporter = "XPRT_TEST_EXPORTER"

// runExporter serves one client an export of pattern(1 MiB), until standard input ends.
func runExporter(t *testing.T) {
	r := newRig(t, devices()[0])
	exported := r.register(pattern(1 << 20))
	r.mux.Handle(procTest, func(_ context.Context, req *Request, reply *Reply) error {
		e, err := req.Peer.Export(exported, ReadOnly)
		if err == nil {
			_, err = reply.Write(e.Handle())
		}
		return err
	})
	fmt.Println(r.listen(Config{TrustedPeers: true}).URL())
	_, _ = io.Copy(io.Discard, os.Stdin)
}

func TestAReadNeedsNoServerProcess(t *testing.T) {
	if !onRDMA() {
		t.Skip("a software device runs in the server's process")
	}
	if os.Getenv(asExporter) != "" {
		runExporter(t)
		return
	}
	r := newRig(t, devices()[0])
	server := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
	server.Env = append(os.Environ(), asExporter+"=1")
	stdin, err := server.StdinPipe()
	require.NoError(t, err)
	stdout, err := server.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, server.Start())
	defer func() {
		require.NoError(t, server.Process.Signal(unix.SIGCONT))
		require.NoError(t, stdin.Close())
		require.NoError(t, server.Wait())
	}()
	_, err = fmt.Fscanln(bufio.NewReader(stdout), &r.addr)
	require.NoError(t, err)

	c, p := r.dial(Config{TrustedPeers: true}), r.buffer(1<<20)
	handle, err := c.Call(r.ctx(), procTest, nil)
	require.NoError(t, err)
	require.NoError(t, c.ReadAt(r.ctx(), handle, p[:1], 0))
	require.NoError(t, server.Process.Signal(unix.SIGSTOP))
	require.NoError(t, unix.Waitid(unix.P_PID, server.Process.Pid, new(unix.Siginfo), unix.WSTOPPED, nil))
	for range 5 {
		clear(p)
		require.NoError(t, c.ReadAt(r.ctx(), handle, p, 0))
		requireSame(t, pattern(1<<20), p)
	}
}
