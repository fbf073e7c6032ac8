package fabric

import (
	"io"
	"net"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

func TestRelay(t *testing.T) {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer ln.Close()
	f := Relays(0)
	defer f.Close()
	routes, err := f.Routes(ln.Addr().String())
	require.NoError(t, err)
	connect := func() (near, far net.Conn) {
		near, err := net.Dial("tcp", routes[0])
		require.NoError(t, err)
		far, err = ln.Accept()
		require.NoError(t, err)
		t.Cleanup(func() { _, _ = near.Close(), far.Close() })
		return near, far
	}

	near, far := connect()
	require.NoError(t, f.Set(0, Silent))
	_, err = near.Write([]byte("late"))
	require.NoError(t, err)
	require.NoError(t, near.Close())
	require.NoError(t, far.SetReadDeadline(time.Now().Add(20*time.Millisecond)))
	_, err = far.Read(make([]byte, 1))
	require.ErrorIs(t, err, os.ErrDeadlineExceeded, "neither bytes nor the hang-up pass")
	require.NoError(t, far.SetReadDeadline(time.Time{}))
	require.NoError(t, f.Set(0, Up))
	got, err := io.ReadAll(far)
	require.NoError(t, err)
	require.Equal(t, "late", string(got))

	near, _ = connect()
	require.NoError(t, f.Set(0, Dead))
	_, err = near.Read(make([]byte, 1))
	require.Error(t, err)
	require.NoError(t, f.Set(0, Up))
	connect()
}

func TestAPacerKeepsItsRate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) { // on a virtual clock
		p, began := pacer{rate: 1000}, time.Now()
		for range 10 {
			p.wait(100)
		}
		require.Equal(t, time.Second-burst, time.Since(began))
	})
}

func TestExternalRoutes(t *testing.T) {
	routes, err := External([]string{"192.0.2.7", "[2001:db8::7]?source=2001:db8::1"}, "").Routes("rdma://0.0.0.0:99")
	require.NoError(t, err)
	require.Equal(t, []string{"rdma://192.0.2.7:99", "rdma://[2001:db8::7]:99?source=2001:db8::1"}, routes)
}
