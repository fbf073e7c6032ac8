package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestDemo(t *testing.T) {
	var out strings.Builder
	require.NoError(t, demo("localhost:0", &out))
	require.Regexp(t, `[1-9]\d{2,} puts each ran once and were read back, through [1-9]\d+ reconnects and 3 restarts`, out.String())
}

func TestBadAddress(t *testing.T) {
	require.ErrorContains(t, demo("localhost", new(strings.Builder)), "port 0")
}
