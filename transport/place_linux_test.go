package transport_test

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/verbstest"
)

// The device here refuses to register any more, as at the limit on locked memory.
func TestAnAbsentPeerKeepsItsBuffers(t *testing.T) {
	each(t, bothPools([]network{onMem}), func(t *testing.T, r *rig) {
		client, server := r.pair()
		established := r.client
		r.server.SetHook(func(c verbstest.Call) error {
			if c.Name == "PD.Register" {
				return mem.ErrLimit
			}
			return nil
		})
		r.cut(client, server)
		eventually(t, "its link is drained", func() bool { return r.server.audit.Stats().Open.QPs == 0 })
		r.client = r.newHost()
		r.admitsAgain() // on the listener's spare
		r.refused("locked-memory limit")
		established.Restore()
		works(t, client, server)
	})
}

func TestAnAbsentPeerKeepsADescriptor(t *testing.T) {
	r := newRig(t, onTCP)
	r.listen()
	var peers []*peer
	for id := range byte(10) {
		p, _ := r.dialingPeer(id)
		peers = append(peers, p)
	}
	for _, p := range peers {
		p.close()
	}
	eventually(t, "they are absent", func() bool { return r.ln.Stats().Absent == 10 && r.server.audit.Stats().Open.Endpoints == 0 })
	ep, err := r.device.Resolve(limited(t), bare(r.url), verbs.PathOptions{})
	require.NoError(t, err)
	newPeer(t, ep)

	free := leaveDescriptors(t, 4) // two for this connection, and too few for the absent
	_, err = ep.Connect(limited(t), verbs.ConnParams{Data: goodHello.Append(nil)})
	free()
	assert.Contains(t, refusal(t, err).Reason, "ulimit -n")

	for id := range byte(10) {
		commit := firstCommit(id)
		commit.Generation, commit.Resume = 2, true
		p := r.connected()
		require.Equal(t, codec.Accepted, p.commit(commit).Verdict)
		p.send(frame(codec.Frame{Flags: codec.FrameReset}, nil))
	}
}

// leaveDescriptors uses up all but n of the process's descriptors, until free.
func leaveDescriptors(t *testing.T, n int) (free func()) {
	var limit unix.Rlimit
	require.NoError(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit))
	require.NoError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 256, Max: limit.Max}))
	var files []*os.File
	for f, err := os.Open(os.DevNull); err == nil; f, err = os.Open(os.DevNull) {
		files = append(files, f)
	}
	for _, f := range files[:n] {
		f.Close()
	}
	return func() {
		for _, f := range files[n:] {
			f.Close()
		}
		require.NoError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &limit))
	}
}
