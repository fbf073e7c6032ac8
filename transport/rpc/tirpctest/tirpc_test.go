package tirpctest

import (
	"bytes"
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/transport/rpc"
	"github.com/goxprt/xprt/transport/rpc/typed"
)

var programs = flag.String("programs", "", "the folder with the client and the server that are built from testdata")

const program = 0x20000077

type pair struct{ A, B int64 }

var (
	add     = typed.Proc[pair, int64]{Program: program, Version: 1, Procedure: 1}
	reverse = typed.Proc[[]byte, []byte]{Program: program, Version: 1, Procedure: 2}
	uid     = typed.Proc[struct{}, uint32]{Program: program, Version: 1, Procedure: 3}
)

func listen(t *testing.T) *net.TCPListener {
	if *programs == "" {
		t.Skip("needs programs that link libtirpc; run scripts/tirpc-interop")
	}
	ln, err := net.ListenTCP("tcp4", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(t, err)
	return ln
}

func TestLibtirpcClientAgainstServer(t *testing.T) {
	ln := listen(t)
	var mux rpc.Mux
	add.Handle(&mux, func(_ context.Context, p pair) (int64, error) { return p.A + p.B, nil })
	reverse.Handle(&mux, func(_ context.Context, b []byte) ([]byte, error) {
		slices.Reverse(b)
		return b, nil
	})
	uid.Handle(&mux, func(ctx context.Context, _ struct{}) (uint32, error) {
		if auth := typed.Request(ctx).Auth; auth != nil {
			return auth.UID, nil
		}
		return 0, rpc.AuthTooWeak
	})
	server, err := rpc.NewServer(ln, &mux, nil)
	require.NoError(t, err)
	out, err := exec.CommandContext(t.Context(), filepath.Join(*programs, "client"), fmt.Sprint(ln.Addr().(*net.TCPAddr).Port)).CombinedOutput()
	require.NoError(t, err, "%s", out)
	require.NoError(t, server.Shutdown(t.Context()))
	require.GreaterOrEqual(t, server.Stats().Calls, uint64(12))
}

func dialLibtirpc(t *testing.T, cfg *rpc.Config) *rpc.Client {
	ln := listen(t)
	defer ln.Close()
	socket, err := ln.File()
	require.NoError(t, err)
	defer socket.Close()
	server := exec.CommandContext(t.Context(), filepath.Join(*programs, "server"))
	server.ExtraFiles, server.Stderr = []*os.File{socket}, os.Stderr
	require.NoError(t, server.Start())
	t.Cleanup(func() { _ = server.Wait() }) // the test's context has killed it

	conn, err := net.Dial("tcp", ln.Addr().String())
	require.NoError(t, err)
	c, err := rpc.NewClient(conn, cfg)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, c.Close()) })
	return c
}

func TestClientAgainstLibtirpcServer(t *testing.T) {
	c, ctx := dialLibtirpc(t, &rpc.Config{Auth: &rpc.AuthSys{Machine: "alpha", UID: 1234}}), t.Context()
	require.True(t, c.Stats().Foreign)
	sum, err := add.Call(ctx, c, pair{1 << 40, 2})
	require.NoError(t, err)
	require.EqualValues(t, int64(1<<40+2), sum)
	who, err := uid.Call(ctx, c, struct{}{})
	require.NoError(t, err)
	require.EqualValues(t, 1234, who)

	_, err = c.Call(ctx, rpc.Proc{Program: program, Version: 1, Procedure: 99}, nil)
	require.ErrorIs(t, err, rpc.ErrProcedureUnavailable)
	_, err = c.Call(ctx, rpc.Proc{Program: program, Version: 9}, nil)
	require.ErrorAs(t, err, new(*rpc.VersionError))
	_, err = c.Call(ctx, add.Proc(), nil)
	require.ErrorIs(t, err, rpc.ErrGarbageArgs)

	var callers sync.WaitGroup
	for i, size := range []int{0, 1, 4097, 16384, 70001, 5 << 20} {
		callers.Go(func() {
			data := make([]byte, size)
			_, _ = rand.NewChaCha8([32]byte{byte(i)}).Read(data)
			for range 4 {
				got, err := reverse.Call(ctx, c, data)
				slices.Reverse(got)
				assert.NoError(t, err, size)
				assert.True(t, bytes.Equal(data, got), size)
			}
		})
	}
	callers.Wait()
}
