package suite

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestFlagsTakeWhatTheLibraryDoes(t *testing.T) {
	for typed, want := range map[string]string{
		"TCP://127.0.0.1:0/": "tcp://127.0.0.1:0", "[::1]:7/": "[::1]:7", "Mem://A/": "mem://A/", ":0": ":0",
	} {
		got, err := address(" " + typed + " ")
		require.NoError(t, err, typed)
		require.Equal(t, want, got)
	}
	server, err := tcpAddress("tcp://host:7400/")
	require.NoError(t, err)
	require.Equal(t, "host:7400", server)
	list, err := listOf(count(1, 9))(" 1, 2 ,3")
	require.NoError(t, err)
	require.Equal(t, []int{1, 2, 3}, list)
}
