package transport_test

import (
	"io"
	"runtime"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/transport"
)

type gatedFailure chan struct{}

func (g gatedFailure) Write([]byte) (int, error) {
	<-g
	return 0, io.ErrClosedPipe
}

func TestAFailedWriteToHoldsNoCreditsBack(t *testing.T) {
	inVirtualTime(t, transport.ShareNever, func(t *testing.T, client, server *transport.Conn) {
		total := 0
		send := func(times, size int) {
			for range times {
				write(t, client, make([]byte, size))
				total += size
				synctest.Wait()
			}
		}
		send(14, 32<<10+100)
		sink := make(gatedFailure)
		copying := start(func() error { _, err := server.WriteTo(sink); return err })
		synctest.Wait()
		send(9, 32<<10+100)
		send(1, 10)
		close(sink)
		require.ErrorIs(t, copying.wait(t), io.ErrClosedPipe)
		began := time.Now()
		expect(t, server, make([]byte, total))
		require.Zero(t, time.Since(began))
	})
}

func TestALongBacklogIsNotCopiedAgainAndAgain(t *testing.T) {
	if emulated {
		t.Skip("it does not use the device")
	}
	const backlog = 24 << 20
	r := newRig(t, onMem)
	r.configure(func(c *transport.Config) { c.Window, c.KeepAlive = 2*backlog, 10*time.Millisecond })
	client, server := r.pair()
	write(t, client, make([]byte, backlog))
	require.NoError(t, client.Flush(limited(t)))
	p := make([]byte, 8<<10)
	trickle := func() uint64 {
		for range 20 { // each outlasts a tick
			write(t, client, p)
			_, err := io.ReadFull(server, p)
			require.NoError(t, err)
			time.Sleep(5 * time.Millisecond)
			runtime.GC() // so that pools hide nothing
		}
		var stats runtime.MemStats
		runtime.ReadMemStats(&stats)
		return stats.TotalAlloc
	}
	settled := trickle()
	require.Less(t, trickle()-settled, uint64(backlog))
}
