package fabric

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestExternalRoutes(t *testing.T) {
	routes, err := External([]string{"192.0.2.7", "[2001:db8::7]?source=2001:db8::1"}, "").Routes("rdma://0.0.0.0:99")
	require.NoError(t, err)
	require.Equal(t, []string{"rdma://192.0.2.7:99", "rdma://[2001:db8::7]:99?source=2001:db8::1"}, routes)
}
