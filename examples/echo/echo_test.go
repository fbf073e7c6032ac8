//go:build unix

package main

import (
	"bufio"
	"bytes"
	"context"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// The test binary is also the program, so that tests run it as a process of its own.
func TestMain(m *testing.M) {
	if os.Getenv("XPRT_TEST_AS_ECHO") != "" {
		main()
		return
	}
	os.Exit(m.Run())
}

type process struct {
	*exec.Cmd
	stdout, stderr bytes.Buffer
}

func echo(t *testing.T, args ...string) *process {
	self, err := os.Executable()
	require.NoError(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	p := &process{Cmd: exec.CommandContext(ctx, self, args...)}
	p.Env, p.Stdout, p.Stderr = append(os.Environ(), "XPRT_TEST_AS_ECHO=1"), &p.stdout, &p.stderr
	t.Cleanup(func() { cancel(); _ = p.Wait() })
	return p
}

// exits waits for the process, which it starts if need be, and checks its status.
func (p *process) exits(t *testing.T, status int) {
	t.Helper()
	if p.Process == nil {
		require.NoError(t, p.Start())
	}
	_ = p.Wait() // the status says it all
	require.Equal(t, status, p.ProcessState.ExitCode(), "%s", &p.stderr)
}

// startPiped starts the process and returns its output.
func (p *process) startPiped(t *testing.T) *bufio.Reader {
	p.Stdout = nil
	out, err := p.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, p.Start())
	return bufio.NewReader(out)
}

func startServer(t *testing.T, addr string) (server *process, url string) {
	server = echo(t, "server", "-addr", addr)
	line, err := server.startPiped(t).ReadString('\n')
	require.NoError(t, err)
	url, ok := strings.CutPrefix(strings.TrimSpace(line), "listening on ")
	require.True(t, ok, line)
	return server, url
}

// startClient returns a client that has echoed a line, and whose input stays open.
func startClient(t *testing.T, url string) *process {
	client := echo(t, "client", "-addr", url)
	in, err := client.StdinPipe()
	require.NoError(t, err)
	out := client.startPiped(t)
	_, err = io.WriteString(in, "line\n")
	require.NoError(t, err)
	line, err := out.ReadString('\n')
	require.NoError(t, err)
	require.Equal(t, "line\n", line)
	return client
}

func eachProvider(t *testing.T, test func(t *testing.T, provider, addr string)) {
	for provider, ip := range map[string]string{"tcp": "127.0.0.1", "rdma": os.Getenv("XPRT_TEST_RDMA")} {
		if ip != "" {
			t.Run(provider, func(t *testing.T) { test(t, provider, provider+"://"+net.JoinHostPort(ip, "0")) })
		}
	}
}

func TestDemo(t *testing.T) {
	provider := `tcp \(.+\)|rdma`
	if os.Getenv("XPRT_TEST_DRIVER") == "siw" { // the demo's address is plain
		provider = `tcp \(.+iWARP.+\)`
	} else if os.Getenv("XPRT_TEST_RDMA") != "" {
		provider = "rdma"
	}
	demo := echo(t)
	demo.exits(t, 0)
	assert.Regexp(t, `^provider +(`+provider+`)\nbytes +6617600 echoed and verified.*\nreconnects +\d{2,3}\nlatency +.+\n$`, demo.stdout.String())
	assert.Empty(t, demo.stderr.String())
}

func TestListensOnLoopbackUnlessRDMANeedsMore(t *testing.T) {
	listensOn := func(args ...string) string {
		help := echo(t, append(args, "-h")...)
		help.exits(t, 0)
		return help.stderr.String()
	}
	assert.Contains(t, listensOn("server"), `(default "localhost:7000")`)
	if _, err := os.Stat("/sys/class/infiniband"); err != nil { // TestDemo covers a host with a device
		assert.Contains(t, listensOn(), `(default "localhost:0")`)
	}
}

func TestClientAndServer(t *testing.T) {
	eachProvider(t, func(t *testing.T, provider, addr string) {
		_, url := startServer(t, addr)
		for _, size := range []int{0, 1, 2 << 20} {
			data := make([]byte, size)
			_, _ = rand.NewChaCha8([32]byte{}).Read(data)
			client := echo(t, "client", "-addr", url, "-break-every", map[string]string{"tcp": "2ms", "rdma": "50ms"}[provider])
			client.Stdin = bytes.NewReader(data)
			client.exits(t, 0)
			assert.True(t, bytes.Equal(data, client.stdout.Bytes()), "%d bytes", size)
			assert.Regexp(t, `^provider `+provider+`, \d+ bytes echoed, \d+ reconnects\n$`, client.stderr.String())
		}
	})
}

func TestServerStopsCleanlyOnSignals(t *testing.T) {
	eachProvider(t, func(t *testing.T, _, addr string) {
		for _, signal := range []os.Signal{syscall.SIGINT, syscall.SIGTERM} {
			server, url := startServer(t, addr)
			client := startClient(t, url)
			require.NoError(t, server.Process.Signal(signal))
			server.exits(t, 0)
			assert.Empty(t, server.stderr.String())
			client.exits(t, 1)
			assert.Contains(t, client.stderr.String(), "hung up early")
		}
	})
}

func TestClientFailsWhenTheServerIsKilledAndRestarted(t *testing.T) {
	eachProvider(t, func(t *testing.T, _, addr string) {
		server, url := startServer(t, addr)
		client := startClient(t, url)
		require.NoError(t, server.Process.Kill())
		server.exits(t, -1)
		startServer(t, url)
		client.exits(t, 1)
		assert.Contains(t, client.stderr.String(), "connection lost: the peer no longer knows it")
	})
}

func TestFailuresAreExplained(t *testing.T) {
	_, url := startServer(t, "tcp://127.0.0.1:0")
	for _, c := range []struct {
		args   []string
		status int
		cause  string
	}{
		{[]string{"serve"}, 1, `unknown mode "serve"`},
		{[]string{"-addr", url, "client"}, 1, "give the mode first"},
		{[]string{"client", "-addr", url, "-break-every", "-1s"}, 1, "negative"},
		{[]string{"client", "-addr", url, "-break-every", "5"}, 2, "-break-every"},
		{[]string{"client", "-addr", "localhost"}, 1, "missing port"},
		{[]string{"client", "-addr", "mem://nobody"}, 1, "connection refused"},
		{[]string{"server", "-addr", url}, 1, "address already in use"},
		{[]string{"-h"}, 0, "-addr"},
	} {
		p := echo(t, c.args...)
		p.exits(t, c.status)
		assert.Contains(t, p.stderr.String(), c.cause)
		assert.Empty(t, p.stdout.String())
	}

	// A folder cannot be read, and a file opened for reading cannot be written.
	folder, err := os.Open(t.TempDir())
	require.NoError(t, err)
	defer folder.Close()
	unreadable, unwritable := echo(t, "client", "-addr", url), echo(t, "client", "-addr", url)
	unreadable.Stdin = folder
	unwritable.Stdin, unwritable.Stdout = strings.NewReader("data"), folder
	unreadable.exits(t, 1)
	unwritable.exits(t, 1)
	assert.Contains(t, unreadable.stderr.String(), "is a directory")
	assert.Contains(t, unwritable.stderr.String(), "write")
}
