package rpc

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs"
)

// earlierVersion returns the private data of an RPC peer on version 1, which must not pass for one that is not xprt.
func earlierVersion() verbs.ConnParams {
	return rawParams(append(linuxData(), "xprt\x01\x14\x02\x00\x00\x00\x10\x00\x00\x08\x00\x00\x00\x00\x00\x1b"...))
}

func TestClientOfAnEarlierVersionIsRefused(t *testing.T) {
	r := newRig(t, memDevice)
	r.listen(Config{})
	ep, err := r.auditor.Resolve(r.ctx(), r.hostPort(), verbs.PathOptions{})
	require.NoError(t, err)
	r.newRaw(ep)
	_, err = ep.Connect(r.ctx(), earlierVersion())
	var rejected *verbs.RejectError
	require.ErrorAs(t, err, &rejected)
	refusal, err := codec.ParseRefusal(rejected.Data)
	require.NoError(t, err)
	require.Equal(t, codec.WrongVersion, refusal.Verdict)
}

func TestServerOfAnEarlierVersionGivesErrVersion(t *testing.T) {
	r := newRig(t, memDevice)
	ln, err := r.auditor.Listen(r.hostPort(), verbs.ListenOptions{})
	require.NoError(t, err)
	defer ln.Close()
	ctx, addr := r.ctx(), r.auditor.Name()+"://"+ln.Addr().String()
	dialed := async(func() error {
		_, err := Dial(ctx, addr, r.config(Config{}))
		return err
	})
	ep, _, err := ln.Next()
	require.NoError(t, err)
	defer ep.Close()
	require.NoError(t, ep.Reject(codec.Refusal{Version: 1, Verdict: codec.WrongVersion, Reason: "only 1"}.Append(nil)))
	require.ErrorIs(t, await(t, dialed), transport.ErrVersion)
}
