package meter

import (
	"bytes"
	"fmt"
	"os"
	"runtime"
	"runtime/debug"
	"time"
)

// Work is what a process has spent since it started.
type Work struct {
	CPU        time.Duration
	Allocs     int64
	CgoCalls   int64
	EmptyPolls int64 // known only where a provider counts them
}

// Spent returns the work of this process, but for EmptyPolls.
func Spent() Work {
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return Work{CPU: cpuTime(), Allocs: int64(m.Mallocs), CgoCalls: runtime.NumCgoCall()}
}

// Plus returns the sum of w and o.
func (w Work) Plus(o Work) Work {
	return Work{w.CPU + o.CPU, w.Allocs + o.Allocs, w.CgoCalls + o.CgoCalls, w.EmptyPolls + o.EmptyPolls}
}

// Since returns the work done since o.
func (w Work) Since(o Work) Work {
	return w.Plus(Work{-o.CPU, -o.Allocs, -o.CgoCalls, -o.EmptyPolls})
}

// Resources are what a process holds. Threads, Files and Resident are 0 without Linux's /proc.
type Resources struct {
	Goroutines int64 `json:"goroutines"`
	Threads    int64 `json:"threads"`
	Files      int64 `json:"files"`
	Heap       int64 `json:"heap_bytes"` // live objects and goroutine stacks
	Registered int64 `json:"registered_bytes"`
	Resident   int64 `json:"resident_bytes"`
}

// Held collects the garbage and returns the resources of this process, but for Registered.
func Held() Resources {
	runtime.GC() // a sync.Pool keeps its contents through one collection
	debug.FreeOSMemory()
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	r := Resources{Goroutines: int64(runtime.NumGoroutine()), Heap: int64(m.HeapAlloc + m.StackInuse)}
	if files, err := os.ReadDir("/proc/self/fd"); err == nil {
		r.Files = int64(len(files)) - 1
	}
	status, _ := os.ReadFile("/proc/self/status")
	field := func(name string) (n int64) {
		_, rest, _ := bytes.Cut(status, []byte("\n"+name+":"))
		_, _ = fmt.Fscan(bytes.NewReader(rest), &n)
		return n
	}
	r.Threads, r.Resident = field("Threads"), field("VmRSS")<<10
	return r
}

// Plus returns the sum of r and o.
func (r Resources) Plus(o Resources) Resources {
	return Resources{
		r.Goroutines + o.Goroutines, r.Threads + o.Threads, r.Files + o.Files,
		r.Heap + o.Heap, r.Registered + o.Registered, r.Resident + o.Resident,
	}
}

// Leaks lists what r holds beyond before. The runtime keeps threads and some memory for itself,
// so those do not count.
func (r Resources) Leaks(before Resources) []string {
	var leaks []string
	check := func(what string, extra int64) {
		if extra > 0 {
			leaks = append(leaks, fmt.Sprintf("leaked %s: %s", what, Count(extra)))
		}
	}
	check("goroutines", r.Goroutines-before.Goroutines)
	check("descriptors", r.Files-before.Files)
	check("registered bytes", r.Registered-before.Registered)
	return leaks
}
