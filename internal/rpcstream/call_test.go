package rpcstream

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/internal/rpcwire"
)

// An eagerCaller always has another small call.
type eagerCaller struct{ rpcwire.Caller }

func (eagerCaller) NextLocked() *rpcwire.Call {
	return &rpcwire.Call{Content: rpcwire.Content{Head: make([]byte, 4)}}
}

func TestGrantedBodiesAndNewCallsTakeTurns(t *testing.T) {
	s := &Stream{traffic: new(rpcwire.Traffic)}
	s.OpenCalls(eagerCaller{}, 8)
	for range 3 {
		s.calls.granted.Push(eagerCaller{}.NextLocked())
	}
	for _, left := range []int{2, 2, 1, 1, 0, 0} {
		require.True(t, s.calls.addLocked(new(batch)))
		require.Equal(t, left, s.calls.granted.Len())
	}
}
