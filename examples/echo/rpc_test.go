package main

import (
	"bufio"
	"bytes"
	"context"
	"io"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestRPCDemo(t *testing.T) {
	var out strings.Builder
	require.NoError(t, rpcDemo("tcp://127.0.0.1:0", &out))
	require.Regexp(t, `1100 echoed and verified, [1-9]\d* sent again, each run once`, out.String())
}

func TestRPCServerAndClient(t *testing.T) {
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	said, says := io.Pipe()
	served := make(chan error, 1)
	go func() {
		defer says.Close()
		served <- rpcServer(ctx, "tcp://127.0.0.1:0", says)
	}()
	line, err := bufio.NewReader(said).ReadString('\n')
	require.NoError(t, err)

	in := make([]byte, 2<<20+1)
	_, _ = rand.NewChaCha8([32]byte{}).Read(in)
	var out, report bytes.Buffer
	addr := strings.TrimSpace(strings.TrimPrefix(line, "listening on"))
	require.NoError(t, rpcClient(addr, 5*time.Millisecond, bytes.NewReader(in), &out, &report))
	require.True(t, bytes.Equal(in, out.Bytes()))
	require.Contains(t, report.String(), "2097153 bytes echoed")
	stop()
	require.NoError(t, <-served)
}
