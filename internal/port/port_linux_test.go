package port

import (
	"net"
	"strconv"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestReservedPortRefusesBetweenListeners(t *testing.T) {
	reserved, err := Reserve("127.0.0.1")
	require.NoError(t, err)
	defer reserved.Close()
	addr := net.JoinHostPort("127.0.0.1", strconv.Itoa(reserved.Number))
	for range 2 {
		_, err := net.Dial("tcp", addr)
		require.ErrorIs(t, err, syscall.ECONNREFUSED)
		ln, err := net.Listen("tcp", addr)
		require.NoError(t, err)
		require.NoError(t, ln.Close())
	}
}
