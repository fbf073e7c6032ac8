package transport_test

import (
	"bytes"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/goxprt/xprt/transport"
)

func TestACopyOutKeepsItsBuffer(t *testing.T) {
	unwritable, err := unix.Mmap(-1, 0, os.Getpagesize(), unix.PROT_READ, unix.MAP_ANON|unix.MAP_PRIVATE)
	require.NoError(t, err)
	defer func() { assert.NoError(t, unix.Munmap(unwritable)) }()

	for name, sharing := range map[string]transport.Sharing{"own": transport.ShareNever, "srq": transport.ShareAlways} {
		t.Run(name, func(t *testing.T) {
			inVirtualTime(t, sharing, func(t *testing.T, client, server *transport.Conn) {
				useEveryBuffer := func() {
					for seed := 1; seed <= 16; seed++ {
						data := noiseBytes(seed, 512<<10)
						write(t, client, data)
						expect(t, server, data)
					}
				}
				useEveryBuffer() // a new link's share of an SRQ is too small to lend from
				first := noiseBytes(0, 32<<10)
				write(t, client, first)
				require.NoError(t, client.Flush(t.Context()))
				source, endCopy := server.StallRead(unwritable)
				require.NotEmpty(t, source)
				before := bytes.Clone(source)
				defer func() {
					if bytes.Equal(before, source) { // or else there is no hold to end
						endCopy()
					}
				}()

				expect(t, server, first) // the queue gives its own hold back
				useEveryBuffer()
				require.True(t, bytes.Equal(before, source), "the buffer was reused under the reader")

				server.Reconnect()
				useEveryBuffer() // on the next link, which comes although the drain waits
				require.Positive(t, client.Stats().Reconnects)
				require.True(t, bytes.Equal(before, source), "the buffer was recycled under the reader")
			})
		})
	}
}
