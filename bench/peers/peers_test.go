package main

import (
	"bytes"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/perf/benchfmt"

	"github.com/goxprt/xprt/bench/internal/suite"
)

// The commands check every peer's replies, and that it leaks nothing.
func TestPeers(t *testing.T) {
	for _, line := range []string{
		"rpc -stacks grpc,drpc -size 64,1M -concurrency 2 -rounds 1 -duration 2ms",
		"rpc -stacks grpc,drpc -size 64k -concurrency 2 -rounds 1 -duration 2ms -shape results",
		"rpc -stacks xprt-rpc,grpc -tls -size 64,1M -concurrency 2 -rounds 1 -duration 2ms",
		"rpc -stacks xgrpc,grpc-stubs,xgrpc-stream,grpc-stream -size 64,1M -concurrency 2 -rounds 1 -duration 2ms",
		"rpc -stacks xgrpc-stream,grpc-stream -tls -size 64k -concurrency 2 -rounds 1 -duration 2ms -shape results",
		"storm -stacks xgrpc,xgrpc-stream -conns 10",
		"latency -size 64,1M -concurrency 1,4 -rounds 1 -duration 2ms",
		"storm -stacks grpc,drpc,netrpc -conns 10",
		"storm -stacks grpc,drpc,netrpc -conns 10 -scenario outage -outage 20ms",
	} {
		var out, errs bytes.Buffer
		p := suite.Program{Stacks: stacks(), Out: &out, Err: &errs}
		require.Zero(t, p.Main(strings.Fields(line)), "%s\n%s", line, &errs)
		var names []string
		for lines := benchfmt.NewReader(&out, line); lines.Scan(); {
			result, ok := lines.Result().(*benchfmt.Result)
			require.True(t, ok, "benchstat would not read this: %v", lines.Result())
			names = append(names, string(result.Name))
		}
		require.Regexp(t, "stack=(x?grpc|tcp-spin)", strings.Join(names, " "), line)
	}
}
