//go:build linux && cgo

package ibv

import (
	"os"
	"strconv"
	"sync"
	"syscall"
	"testing"

	"github.com/goxprt/xprt/verbs"
)

// Go preempts goroutines with SIGURG, and profilers send signals too.
func TestSignalsDoNotDisturbAConnect(t *testing.T) {
	ip := deviceIP(t)
	ln := mustListen(t, ip, verbs.ListenOptions{})
	stop := make(chan struct{})
	var signalling sync.WaitGroup
	defer signalling.Wait()
	defer close(stop)
	signalling.Go(func() {
		for {
			threads, _ := os.ReadDir("/proc/self/task")
			for _, thread := range threads {
				id, _ := strconv.Atoi(thread.Name())
				_ = syscall.Tgkill(os.Getpid(), id, syscall.SIGURG) // the thread may have ended
			}
			select {
			case <-stop:
				return
			default:
			}
		}
	})
	for range 15 {
		connect(t, ln, ip, verbs.PathOptions{})
	}
}
