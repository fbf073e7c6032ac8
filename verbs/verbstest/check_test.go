package verbstest

import (
	"fmt"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/soft"
)

func (r *recorder) Fatalf(format string, a ...any) {
	r.Error(fmt.Sprintf(format, a...))
	runtime.Goexit()
}

// failureOf runs a check and returns why it failed, or "".
func failureOf(t *testing.T, p verbs.Provider, check func(*rig)) string {
	rec := &recorder{TB: t}
	r := newRig(rec, p, "127.0.0.1:0", verbs.DeviceAttr{MaxQPWR: 64, MaxCQE: 256, MaxReadDepth: 4})
	done := make(chan struct{})
	go func() {
		defer close(done)
		check(r)
	}()
	<-done
	rec.cleanups[0]()
	return rec.log
}

func TestReadThenSendFindsOvertakenReads(t *testing.T) {
	for _, mk := range []func(soft.Personality) verbs.Provider{soft.NewMem, soft.NewTCP} {
		require.Empty(t, failureOf(t, mk(soft.Personality{}), checkReadThenSend))
		require.Contains(t, failureOf(t, mk(soft.Personality{OvertakenReads: true}), checkReadThenSend), "the next completion is of 0x0")
	}
}
