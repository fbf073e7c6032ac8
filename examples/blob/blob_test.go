package main

import (
	"crypto/sha256"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/transport/rpc"
)

func testAddr() string {
	if ip := os.Getenv("XPRT_TEST_RDMA"); ip != "" {
		return "rdma://" + net.JoinHostPort(ip, "0")
	}
	return "tcp://127.0.0.1:0"
}

// startServer has a cache of one block.
func startServer(t *testing.T) (s *server, dir string) {
	dir = t.TempDir()
	s, err := listen(testAddr(), dir, 1)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, s.close()) })
	return s, dir
}

func startClient(t *testing.T, s *server) *client {
	c, err := dial(t.Context(), s.URL(), 0)
	require.NoError(t, err)
	t.Cleanup(c.close)
	return c
}

func requireSameTree(t *testing.T, want, got string) {
	wantSums, err := sumTree(want)
	require.NoError(t, err)
	gotSums, err := sumTree(got)
	require.NoError(t, err)
	require.NotEmpty(t, wantSums)
	require.Equal(t, wantSums, gotSums)
}

// The tree is the project's manual and part of its source, and the start of this program.
func TestRealFilesThroughAHundredFailures(t *testing.T) {
	tree := t.TempDir()
	require.NoError(t, os.CopyFS(filepath.Join(tree, "docs"), os.DirFS("../../docs")))
	require.NoError(t, os.CopyFS(filepath.Join(tree, "source", "examples"), os.DirFS("..")))
	self, err := os.Executable()
	require.NoError(t, err)
	program, err := os.ReadFile(self)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(filepath.Join(tree, "program"), program[:3<<20+1], 0o666))

	var out strings.Builder
	require.NoError(t, run(t.Context(), []string{"-addr", testAddr(), tree}, &out))
	require.Regexp(t, `exports +[1-9]\d+ reads, [1-9]\d* evictions\nreconnects +\d{3}`, out.String())
}

func TestFilesAreServedOnLoopbackByDefault(t *testing.T) {
	var out strings.Builder
	// The demo listens before it finds the tree empty.
	require.ErrorContains(t, run(t.Context(), []string{t.TempDir()}, &out), "no file with")
	require.Regexp(t, `^listening on 127\.0\.0\.1:\d+\n$`, out.String())
}

func TestClientsFightOverOneBlock(t *testing.T) {
	s, dir := startServer(t)
	tree, err := makeTree(filepath.Join(dir, "tree"))
	require.NoError(t, err)
	copies := []string{t.TempDir(), t.TempDir(), t.TempDir()}
	var clients sync.WaitGroup
	for _, local := range copies {
		clients.Go(func() {
			assert.NoError(t, run(t.Context(), []string{"get", "-addr", s.URL(), "tree/", local}, io.Discard))
		})
	}
	clients.Wait()
	for _, local := range copies {
		requireSameTree(t, tree, local)
	}
}

func TestAStaleHandleIsReplacedByACall(t *testing.T) {
	// The test counts on the callback, however slow the machine is.
	usual := evictionTimeout
	evictionTimeout = time.Minute
	t.Cleanup(func() { evictionTimeout = usual })
	s, dir := startServer(t)
	c := startClient(t, s)
	read := func(content string) {
		require.NoError(t, os.WriteFile(filepath.Join(dir, content), []byte(content), 0o666))
		got, err := c.readBlock(t.Context(), blockRef{sum: sha256.Sum256([]byte(content)), name: content})
		require.NoError(t, err)
		require.Equal(t, content, string(got))
	}
	read("first")
	first := sha256.Sum256([]byte("first"))
	stale := c.exported[first]
	read("second")
	require.NotContains(t, c.exported, first, "the callback has come")
	require.ErrorIs(t, c.rpc.ReadAt(t.Context(), stale.handle, make([]byte, 1), 0), rpc.ErrExportClosed)
	c.exported[first] = stale
	read("first")
}

func TestACorruptBlockIsNotWritten(t *testing.T) {
	s, _ := startServer(t)
	c, local := startClient(t, s), filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(local, []byte("content"), 0o666))
	require.NoError(t, c.put(t.Context(), local, "a/b"))
	b := s.cache.lookup(sha256.Sum256([]byte("content")))
	b.data[0]++
	s.cache.release(b)
	require.ErrorContains(t, c.get(t.Context(), "a/b", local), "does not have its sum")
	left, err := sumTree(filepath.Dir(local))
	require.NoError(t, err)
	require.Equal(t, map[string]sum{"file": sha256.Sum256([]byte("content"))}, left)
}

func TestBadInput(t *testing.T) {
	s, dir := startServer(t)
	for want, args := range map[string][]string{
		"use one of":         {"get", "x"},
		"use 1 to":           {"serve", "-blocks", "0", dir},
		"no file with":       {"-addr", testAddr(), dir},
		"no such file":       {"get", "-addr", s.URL(), "missing", dir},
		"escapes from":       {"put", "-addr", s.URL(), "main.go", "../main.go"},
		"the tree \"serv\":": {"serv"},
	} {
		require.ErrorContains(t, run(t.Context(), args, io.Discard), want)
	}
	left, err := os.ReadDir(dir)
	require.NoError(t, err)
	require.Empty(t, left)
	err = startClient(t, s).rpc.Do(t.Context(), &rpc.Call{Proc: procAppend, Data: make([]byte, blockSize+1)})
	require.ErrorContains(t, err, "over the limit")
}
