package cable

import (
	"io"
	"net"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

func TestSilenceAndCut(t *testing.T) {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer ln.Close()
	c := WithRate(0)
	defer c.Close()
	route, err := c.Route(ln.Addr().String())
	require.NoError(t, err)
	connect := func() (near, far net.Conn) {
		near, err := net.Dial("tcp", route)
		require.NoError(t, err)
		far, err = ln.Accept()
		require.NoError(t, err)
		t.Cleanup(func() { _, _ = near.Close(), far.Close() })
		return near, far
	}

	near, far := connect()
	c.Silence()
	_, err = near.Write([]byte("late"))
	require.NoError(t, err)
	require.NoError(t, near.Close())
	require.NoError(t, far.SetReadDeadline(time.Now().Add(20*time.Millisecond)))
	_, err = far.Read(make([]byte, 1))
	require.ErrorIs(t, err, os.ErrDeadlineExceeded, "neither bytes nor the hang-up pass")
	require.NoError(t, far.SetReadDeadline(time.Time{}))
	c.Mend()
	got, err := io.ReadAll(far)
	require.NoError(t, err)
	require.Equal(t, "late", string(got))

	near, _ = connect()
	c.Cut()
	_, err = near.Read(make([]byte, 1))
	require.Error(t, err)
	c.Mend()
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
