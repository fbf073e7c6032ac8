package transport_test

import (
	"bytes"
	"context"
	"io"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/transport"
)

func expectMessage(t testing.TB, c *transport.Conn, want []byte) {
	t.Helper()
	got, err := c.ReceiveMessage(limited(t), nil)
	require.NoError(t, err)
	require.True(t, bytes.Equal(want, got), "got %d bytes that differ from the %d sent", len(got), len(want))
}

func receiveError(ctx context.Context, c *transport.Conn) error {
	_, err := c.ReceiveMessage(ctx, nil)
	return err
}

func TestMessagesSurviveLinkFailures(t *testing.T) {
	const window = 64 << 10
	sizes := []int{0, 1, 0, 0, 95, 96, 97, 4096, 8 << 10, window - 8, window - 4, window, window + 1, 300 << 10, 0}
	data := noiseBytes(1, 400<<10)
	each(t, everywhere(), func(t *testing.T, r *rig) {
		r.configure(func(c *transport.Config) { c.Window = window })
		client, server := r.pair()
		var senders []task
		for _, c := range []*transport.Conn{client, server} {
			senders = append(senders, start(func() error {
				for i, size := range sizes {
					if err := c.SendMessage(limited(t), data[i:][:size]); err != nil {
						return err
					}
				}
				return c.CloseWrite()
			}))
		}
		for i, size := range sizes {
			if i%3 == 0 && size < window {
				r.reconnect(i, client, server)
			}
			expectMessage(t, server, data[i:][:size])
			expectMessage(t, client, data[i:][:size])
		}
		for i, c := range []*transport.Conn{client, server} {
			require.NoError(t, senders[i].wait(t))
			assert.Equal(t, io.EOF, receiveError(limited(t), c))
			assert.EqualValues(t, len(sizes), c.Stats().MessagesSent)
			assert.EqualValues(t, len(sizes), c.Stats().MessagesReceived)
		}
	})
}

func TestMessageLimit(t *testing.T) {
	bothWays(t, []network{onMem}, func(t *testing.T, r *rig, pair func() (a, b *transport.Conn)) {
		r.server.cfg.MaxMessage = 1000
		a, b := pair()
		data := noiseBytes(1, 1001)
		err := a.SendMessage(limited(t), data)
		failsWith(t, err, transport.ErrMessageTooLarge)
		assert.ErrorContains(t, err, "Config.MaxMessage")
		require.NoError(t, a.SendMessage(limited(t), data[:1000]))
		expectMessage(t, b, data[:1000])
	})
}

func TestDefaultMessageLimit(t *testing.T) {
	client, server := newRig(t, onMem).pair()
	data := make([]byte, 64<<20+1)
	failsWith(t, client.SendMessage(limited(t), data), transport.ErrMessageTooLarge)
	data = data[:sized(64<<20, 4<<20)]
	copy(data[len(data)-3:], "end")
	sending := start(func() error { return client.SendMessage(limited(t), data) })
	expectMessage(t, server, data)
	require.NoError(t, sending.wait(t))
}

func TestInterruptedSendDeliversNothing(t *testing.T) {
	for _, how := range []string{"context", "deadline", "CloseWrite", "Close"} {
		t.Run(how, func(t *testing.T) {
			each(t, withDevice(onMem), func(t *testing.T, r *rig) {
				r.configure(func(c *transport.Config) { c.Window = 4 << 10 })
				client, server := r.pair()
				require.NoError(t, client.SendMessage(limited(t), []byte("before")))
				ctx, cancel := context.WithCancel(limited(t))
				defer cancel()
				sending := start(func() error { return client.SendMessage(ctx, make([]byte, 64<<10)) })
				stillBlocked(t, sending)
				var cause error
				switch how {
				case "context":
					cancel()
					cause = context.Canceled
				case "deadline":
					require.NoError(t, client.SetWriteDeadline(time.Now()))
					cause = os.ErrDeadlineExceeded
				case "CloseWrite":
					require.NoError(t, client.CloseWrite())
				case "Close":
					closeUnderAWrite(t, start(client.Close))
				}
				err := sending.wait(t)
				require.Error(t, err)
				server.Reconnect()
				expectMessage(t, server, []byte("before"))
				if cause == nil {
					assert.Equal(t, io.EOF, receiveError(limited(t), server))
					return
				}
				failsWith(t, err, cause)
				require.NoError(t, client.SetWriteDeadline(time.Time{}))
				sending = start(func() error { return client.SendMessage(limited(t), []byte("after")) })
				expectMessage(t, server, []byte("after"))
				require.NoError(t, sending.wait(t))
				assert.EqualValues(t, 2, client.Stats().MessagesSent)
			})
		})
	}
}

func TestInterruptedReceiveLosesNothing(t *testing.T) {
	r := newRig(t, onMem)
	r.configure(func(c *transport.Config) { c.Window = 4 << 10 })
	client, server := r.pair()
	data := noiseBytes(1, 64<<10)
	sending := start(func() error { return client.SendMessage(limited(t), data) })
	stillBlocked(t, sending)
	r.cut(client, server)
	buf := make([]byte, len(data))
	for range 2 {
		msg, err := server.ReceiveMessage(expiring(t, moment), buf)
		failsWith(t, err, context.DeadlineExceeded)
		assert.Empty(t, msg)
		clear(buf) // the caller's again
	}
	r.mend()
	msg, err := server.ReceiveMessage(limited(t), buf)
	require.NoError(t, err)
	assert.True(t, bytes.Equal(data, msg))
	assert.Same(t, &buf[0], &msg[0])
	require.NoError(t, sending.wait(t))
}

func TestLostConnDeliversNoPartOfAMessage(t *testing.T) {
	r := newRig(t, onMem)
	r.configure(func(c *transport.Config) { c.Window, c.ResumeWindow = 4<<10, 10*time.Millisecond })
	client, server := r.pair()
	sending := start(func() error { return client.SendMessage(limited(t), make([]byte, 64<<10)) })
	stillBlocked(t, sending)
	r.cut(client, server)
	msg, err := server.ReceiveMessage(limited(t), nil)
	failsWith(t, err, transport.ErrResumeExpired)
	assert.Empty(t, msg)
	failsWith(t, sending.wait(t), transport.ErrResumeExpired)
}

func TestADirectionCarriesBytesOrMessages(t *testing.T) {
	client, server := newRig(t, onMem).pair()
	write(t, client, []byte("bytes"))
	require.NoError(t, server.SendMessage(limited(t), []byte("message")))
	assert.ErrorContains(t, client.SendMessage(limited(t), nil), "carries bytes")
	assert.ErrorContains(t, writeError(server, []byte("x")), "carries messages")
	assert.ErrorContains(t, receiveError(limited(t), server), "use Read")
	assert.ErrorContains(t, readError(client), "use ReceiveMessage")
	expect(t, server, []byte("bytes"))
	expectMessage(t, client, []byte("message"))
}
