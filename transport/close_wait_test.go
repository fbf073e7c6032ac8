package transport_test

import (
	"bytes"
	"context"
	"io"
	"net"
	"net/http"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/transport"
)

const (
	firstLook  = 20 * time.Millisecond
	lastLook   = 250 * time.Millisecond // the longest time between two
	stallLimit = 5 * time.Second
	stalled    = "acknowledged nothing for 5s"
)

// A closing is a Conn that a test closes, and its peer.
type closing struct {
	*testing.T
	rig        *rig
	conn, peer *transport.Conn
	near, far  *host
	data       []byte // all that conn has taken
}

// closeEitherEnd runs test on a dialer's Conn and on a listener's.
func closeEitherEnd(t *testing.T, resumeWindow time.Duration, test func(*closing)) {
	for _, side := range []string{"dialer", "listener"} {
		t.Run(side, func(t *testing.T) {
			withSmallFrames(t, func(t *testing.T, r *rig) {
				r.configure(func(c *transport.Config) { c.ResumeWindow = resumeWindow })
				c := &closing{T: t, rig: r, near: r.client, far: r.server}
				c.conn, c.peer = r.pair()
				if side == "listener" {
					c.conn, c.peer, c.near, c.far = c.peer, c.conn, c.far, c.near
				}
				require.NoError(t, c.peer.SetDeadline(time.Time{}))
				require.NoError(t, c.conn.SetDeadline(time.Time{}))
				defer r.mend()
				test(c)
			})
		})
	}
}

func (c *closing) write(n int) {
	more := noiseBytes(len(c.data), n)
	write(c.T, c.conn, more)
	c.data = append(c.data, more...)
}

// pause leaves the peer's device taking what fits its receives, and nobody to answer.
func (c *closing) pause() { c.far.BlackHoleLinks() }

func (c *closing) cut() { c.rig.cut(c.conn, c.peer) }

// slowDown makes a window's worth take over ten seconds.
func (c *closing) slowDown() { c.far.DelayCompletions(3 * time.Second) }

// close returns how long Close took, and its result.
func (c *closing) close() (time.Duration, error) {
	began := time.Now()
	err := c.conn.Close()
	return time.Since(began), err
}

// exit lets nothing more leave the closed Conn.
func (c *closing) exit() { c.near.BlackHoleLinks() }

func (c *closing) expectAll() {
	c.Helper()
	got, err := io.ReadAll(c.peer)
	require.NoError(c, err, "after %d of %d bytes", len(got), len(c.data))
	require.True(c, bytes.Equal(c.data, got), "%d of %d bytes came", len(got), len(c.data))
}

func TestHowLongCloseWaits(t *testing.T) {
	for name, want := range map[string]struct {
		before func(*closing)
		wait   time.Duration
		late   time.Duration // by which it may be longer
		fails  bool
	}{
		"for a peer that answers":           {before: func(c *closing) { c.write(1 << 20) }, late: firstLook / 2},
		"idle, for a paused peer":           {before: (*closing).pause, wait: firstLook},
		"idle, with no link":                {before: (*closing).cut, wait: firstLook},
		"for 8 KiB that a paused peer took": {before: func(c *closing) { c.pause(); c.write(8 << 10) }, wait: firstLook},
		"for 64 KiB, until a running peer would have answered": {
			before: func(c *closing) { c.pause(); c.write(64 << 10) }, wait: 2 * time.Second, late: lastLook,
		},
		"for as much that it took long ago": {
			before: func(c *closing) { c.pause(); c.write(64 << 10); time.Sleep(2 * stallLimit) }, wait: firstLook,
		},
		"for more than it is sure to take": {
			before: func(c *closing) { c.pause(); c.write(64<<10 + 1) }, wait: stallLimit, late: lastLook, fails: true,
		},
		"for a byte that cannot leave": {
			before: func(c *closing) { c.rig.silence(); c.write(1) }, wait: stallLimit, late: lastLook, fails: true,
		},
		"from a write that follows a long rest": {
			before: func(c *closing) { time.Sleep(time.Minute); c.rig.silence(); c.write(1) }, wait: stallLimit, late: lastLook, fails: true,
		},
		"from the last progress, which a tick notes": {
			before: func(c *closing) { c.rig.silence(); c.write(1); time.Sleep(3 * time.Second) },
			wait:   2 * time.Second, late: time.Second + lastLook, fails: true,
		},
		"from the link's loss": {
			before: func(c *closing) {
				c.near.BlackHoleLinks()
				c.rig.client.BlackHoleConnects()
				c.write(1)
				time.Sleep(4 * time.Second)
				c.conn.Reconnect()
				time.Sleep(2 * time.Second)
			},
			wait: 3 * time.Second, late: lastLook + firstLook, fails: true,
		},
		"with a link that was lost long ago": {
			before: func(c *closing) { c.cut(); time.Sleep(2 * stallLimit); c.write(1) }, wait: firstLook, fails: true,
		},
	} {
		t.Run(name, func(t *testing.T) {
			closeEitherEnd(t, time.Hour, func(c *closing) {
				want.before(c)
				took, err := c.close()
				if want.fails {
					assert.ErrorContains(c, err, stalled, "Close promised bytes that may be lost")
				} else {
					assert.NoError(c, err)
				}
				assert.GreaterOrEqual(c, took, want.wait, "Close gave up early")
				assert.LessOrEqual(c, took, want.wait+want.late, "Close waited too long")
				c.rig.mend()
				c.expectAll()
			})
		})
	}
}

func TestCloseHasNoLimitWhileBytesMove(t *testing.T) {
	// The sizes leave each kind of rest behind the last acknowledgement but one.
	for size := 1 << 20; size > 750<<10; size -= 40 << 10 {
		closeEitherEnd(t, time.Second, func(c *closing) {
			c.slowDown()
			c.write(size)
			require.NoError(c, c.conn.SetWriteDeadline(time.Now()), "as crypto/tls does")
			took, err := c.close()
			require.NoError(c, err, "Close gave up while bytes moved")
			require.Greater(c, took, stallLimit, "the path is not slow enough to show anything")
			c.exit()
			require.NoError(c, c.peer.SetReadDeadline(time.Now().Add(time.Millisecond)))
			c.expectAll()
		})
	}
}

func TestCloseWaitsOutAnOutage(t *testing.T) {
	closeEitherEnd(t, time.Hour, func(c *closing) {
		c.cut()
		c.write(100)
		closed := start(c.conn.Close)
		time.Sleep(3 * time.Second)
		stillBlocked(c, closed)
		c.rig.mend()
		require.NoError(c, closed.wait(c))
		c.exit()
		c.expectAll()
	})
}

func TestDeliveryAfterCloseHasNoLimitWhileBytesMove(t *testing.T) {
	closeEitherEnd(t, 12*time.Second, func(c *closing) {
		c.rig.silence()
		c.write(1 << 20)
		require.ErrorContains(c, c.conn.Close(), stalled)
		c.slowDown()
		c.rig.mend()
		began := time.Now()
		c.expectAll()
		require.Greater(c, time.Since(began), 12*time.Second, "the path is not slow enough to show anything")
	})
}

func TestClosedConnGivesUpOnASilentPeer(t *testing.T) {
	const window = 20 * time.Second
	closeEitherEnd(t, window, func(c *closing) {
		c.rig.silence()
		c.write(4)
		require.ErrorContains(c, c.conn.Close(), stalled)
		time.Sleep(window - stallLimit - time.Second)
		require.Empty(c, c.near.seen(transport.Closed))
		time.Sleep(time.Second + lastLook)
		ended := c.near.seen(transport.Closed)
		require.Len(c, ended, 1)
		assert.ErrorIs(c, ended[0].Cause, transport.ErrResumeExpired)
	})
}

func TestLinksThatKeepFailingAreNoProgress(t *testing.T) {
	withSmallFrames(t, func(t *testing.T, r *rig) {
		ln := r.listenByHand()
		p, c := r.listeningPeer(ln)
		p.close()
		p = r.answer(ln, goodHello.Append(nil))
		write(t, c, []byte("never acknowledged"))
		closed := start(c.Close)
		for range stallLimit/time.Second + 1 {
			p.confirm(codec.Accepted, goodState.Append(nil))
			p.receive()
			p.close()
			p = r.answer(ln, goodHello.Append(nil))
			time.Sleep(time.Second)
		}
		require.NotEmpty(t, closed, "each lost link put the limit off")
		require.ErrorContains(t, <-closed, stalled)
		p.confirm(codec.Unknown, nil)
	})
}

// What rides behind a commit is dropped if the listener turns that down.
func TestAnUnconfirmedLinkIsNotLive(t *testing.T) {
	withSmallFrames(t, func(t *testing.T, r *rig) {
		ln := r.listenByHand()
		p, c := r.listeningPeer(ln)
		p.close()
		p = r.answer(ln, goodHello.Append(nil))
		synctest.Wait()
		write(t, c, []byte("early"))
		closed := start(c.Close)
		time.Sleep(time.Second)
		p.confirm(codec.Expired, nil)
		failsWith(t, closed.wait(t), transport.ErrResumeExpired)
	})
}

// Only a tick acknowledges a few bytes, and a peer's Close takes their absence for a stall.
func TestTicksGoOnAfterASlowConfirmation(t *testing.T) {
	withSmallFrames(t, func(t *testing.T, r *rig) {
		ln := r.listenByHand()
		p, c := r.listeningPeer(ln)
		p.close()
		hello := goodHello
		hello.Credits = 8 // with more, the link borrows send contexts and asks for a tick for those
		p = r.answer(ln, hello.Append(nil))
		time.Sleep(1500 * time.Millisecond) // a tick falls between the commit and its answer
		p.confirm(codec.Accepted, goodState.Append(nil))
		p.send(frame(codec.Frame{}, []byte("x")))
		time.Sleep(time.Second)
		p.poll()
		if assert.NotEmpty(t, p.inbox, "no tick acknowledged the byte") {
			assert.EqualValues(t, 1, p.frame().Ack)
		}
		p.send(frame(codec.Frame{Flags: codec.FrameReset}, nil))
		p.awaitHangUp()
		require.NoError(t, c.Close())
	})
}

func TestCloseReportsBytesThatAreLost(t *testing.T) {
	for name, ending := range map[string]struct {
		happen func(*closing)
		want   error
	}{
		"the peer closes":   {func(c *closing) { _ = c.peer.Close(); c.rig.mend() }, syscall.EPIPE},
		"the window passes": {func(*closing) { time.Sleep(time.Minute) }, transport.ErrResumeExpired},
	} {
		t.Run(name, func(t *testing.T) {
			closeEitherEnd(t, 30*time.Second, func(c *closing) {
				c.cut()
				c.write(100)
				ending.happen(c)
				err := c.conn.Close()
				failsWith(c, err, ending.want)
				assert.ErrorContains(c, err, "the last 100 bytes")
			})
		})
	}
}

func TestASecondCloseWaitsWithTheFirst(t *testing.T) {
	closeEitherEnd(t, time.Hour, func(c *closing) {
		c.slowDown()
		c.write(1 << 20)
		first := start(c.conn.Close)
		synctest.Wait()
		failsWith(c, c.conn.Close(), net.ErrClosed)
		synctest.Wait()
		require.NotEmpty(c, first, "the second Close did not wait")
		require.NoError(c, <-first)
	})
}

func TestCloseThatInterruptsAWriteDoesNotWait(t *testing.T) {
	closeEitherEnd(t, time.Hour, func(c *closing) {
		c.rig.silence()
		data, taken := noiseBytes(1, 2<<20), 0
		writing := start(func() (err error) { taken, err = c.conn.Write(data); return err })
		synctest.Wait()
		for _, want := range []string{"a Write was in progress", net.ErrClosed.Error()} {
			took, err := c.close()
			assert.Zero(c, took, "Close waited under a Write")
			assert.ErrorContains(c, err, want)
		}
		failsWith(c, writing.wait(c), net.ErrClosed)
		c.data = data[:taken]
		c.rig.mend()
		c.expectAll()
	})
}

func TestAbortInterruptsClose(t *testing.T) {
	closeEitherEnd(t, time.Hour, func(c *closing) {
		c.slowDown()
		c.write(1 << 20)
		first := start(c.conn.Close)
		synctest.Wait()
		second := start(c.conn.Close)
		time.Sleep(time.Second)
		require.NoError(c, c.conn.Abort())
		synctest.Wait()
		require.NotEmpty(c, first, "Close outlasted Abort")
		require.NotEmpty(c, second)
		assert.ErrorContains(c, <-first, "aborted")
		failsWith(c, c.conn.Abort(), net.ErrClosed)
		got, err := io.ReadAll(c.peer)
		require.Error(c, err, "a stream that was cut ended in EOF")
		assert.True(c, bytes.HasPrefix(c.data, got))
	})
}

func TestAbortAfterCloseTakesNothingBack(t *testing.T) {
	closeEitherEnd(t, time.Hour, func(c *closing) {
		c.cut()
		c.write(4)
		require.ErrorContains(c, c.conn.Close(), stalled)
		failsWith(c, c.conn.Abort(), net.ErrClosed)
		c.rig.mend()
		c.expectAll()
	})
}

func TestBothSidesCloseOnTheirLastCredit(t *testing.T) {
	withSmallFrames(t, func(t *testing.T, r *rig) {
		r.configure(func(c *transport.Config) { c.RecvDepth, c.ResumeWindow = 4, time.Hour })
		client, server := r.pair()
		r.silence()
		var closing []task
		for _, c := range []*transport.Conn{client, server} {
			for range 10 {
				write(t, c, []byte("x"))
			}
			closing = append(closing, start(c.Close))
		}
		for _, k := range closing {
			require.ErrorContains(t, k.wait(t), stalled)
		}
		r.mend()
		eventually(t, "both ends are done", func() bool {
			return len(r.client.seen(transport.Closed))+len(r.server.seen(transport.Closed)) == 2
		})
	})
}

// Shutdown makes the first Close if the handler has returned before it, and else the second.
func TestHTTPShutdownDeliversASlowDownload(t *testing.T) {
	for _, handlerFirst := range []bool{true, false} {
		withSmallFrames(t, func(t *testing.T, r *rig) {
			data, begun, written := noiseBytes(1, 3<<20), make(chan struct{}), make(chan struct{})
			server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
				close(begun)
				defer close(written)
				r.client.DelayCompletions(3 * time.Second)
				_, err := w.Write(data)
				assert.NoError(t, err)
			})}
			ln := r.listen()
			serving := start(func() error { return server.Serve(ln) })
			client := &http.Transport{DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
				return transport.Dial(ctx, r.url, &r.client.cfg)
			}}
			defer client.CloseIdleConnections()
			var got []byte
			download := start(func() error {
				response, err := (&http.Client{Transport: client}).Get("http://test/")
				if err == nil {
					defer response.Body.Close()
					got, err = io.ReadAll(response.Body)
				}
				return err
			})

			<-begun
			if handlerFirst {
				<-written
			}
			synctest.Wait()
			require.NoError(t, server.Shutdown(t.Context()))
			r.server.RemoveDevice() // the process exits
			require.NoError(t, download.wait(t))
			assert.True(t, bytes.Equal(data, got))
			assert.ErrorIs(t, serving.wait(t), http.ErrServerClosed)
		})
	}
}

// withSmallFrames runs test in virtual time, on links that have room for a quarter of a window.
func withSmallFrames(t *testing.T, test func(*testing.T, *rig)) {
	if emulated {
		t.Skip("it does not use the device")
	}
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, onMem)
		r.configure(func(c *transport.Config) { c.Polling, c.BufferSize = transport.PollEvents, 16<<10 })
		test(t, r)
	})
}
