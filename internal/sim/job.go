package sim

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"runtime"
	"sync"
	"time"

	"github.com/goxprt/xprt/transport/rpc"
)

// noise is the random bytes from which all payloads are cut.
var noise = sync.OnceValue(func() []byte {
	b := make([]byte, maxPayload+mib)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b) // it cannot fail
	return b
})

// A job is a Job of one peer.
type job struct {
	Job
	peer *peer
	id   int

	mu   sync.Mutex
	runs map[step]int // how often each call's handler has run

	buffer *rpc.Buffer
	export *rpc.Export
}

// An op names one of a job's operations, among those of both rounds.
type op int

func (ss *serverSide) newJob(p *peer, plan Job) *job {
	j := &job{Job: plan, peer: p, id: len(ss.jobs), runs: map[step]int{}}
	ss.jobs = append(ss.jobs, j)
	return j
}

func (j *job) String() string { return fmt.Sprintf("the %s job of %v", j.Kind, j.peer) }

func (j *job) do(r round) {
	if j.flows() {
		j.flow(r)
		return
	}
	operate := j.call
	if j.Kind == Access {
		j.openExport()
		operate = j.access
	}
	var workers sync.WaitGroup
	for worker := range j.workers() {
		workers.Go(func() {
			var scratch []byte
			for i := range j.Count {
				operate(r, j.op(r, worker, i), &scratch)
				j.Gap.sleep()
			}
		})
	}
	workers.Wait()
}

func (j *job) op(r round, worker, i int) op { return op((int(r)*j.Count+i)*j.workers() + worker) }

// request and answer return an operation's payloads, which differ from those of all others.
func (j *job) request(o op) []byte { return j.payload(2*int(o), j.Size) }
func (j *job) answer(o op) []byte  { return j.payload(2*int(o)+1, j.Reply) }

func (j *job) payload(n, size int) []byte {
	return noise()[(j.id*7919+n*13)%mib:][:size:size]
}

func (j *job) check(o op, got, want []byte) {
	if !bytes.Equal(got, want) {
		j.peer.fail(Wrong, "operation %d of %v got %d bytes %.16x, and should have %d bytes %.16x", o, j, len(got), got, len(want), want)
	}
}

// must fails the run on an error, unless the peer has vanished: then it ends the goroutine's part in the job.
func (j *job) must(err error) {
	switch {
	case err == nil:
	case j.peer.vanishes():
		runtime.Goexit()
	default:
		j.peer.must(err, j.String())
	}
}

// hold makes the receiver pause, as the plan says.
func (j *job) hold() {
	if j.Stopped {
		<-j.peer.ending.Done()
	}
	time.Sleep(time.Duration(j.Hold))
}
