// Package sim runs clusters of the real code in virtual time, on the in-memory device and under the auditor.
//
// [Draw] turns a seed into a [Plan]. [Play] connects that cluster and has each peer do its work twice.
// The first round, the storm, has faults. The second, the calm, has none, though paths stay as slow
// and readers as stopped as they were. Play checks that:
//
//   - nothing is lost, repeated or leaked, and memory stays within its limits;
//   - each healthy peer's work ends within a small multiple of what its path and its share allow;
//   - no link is dropped in the calm.
//
// [Shrink] makes a plan that fails smaller. docs/contributing.md has the commands.
package sim

import (
	"cmp"
	"encoding/json"
	"slices"
	"time"

	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs/soft"
)

// A Plan is a cluster, its work and its faults. Zero values are xprt's defaults, so that it prints briefly.
type Plan struct {
	Device    string `json:",omitzero"` // the name of a personality
	Procs     int    `json:",omitzero"` // GOMAXPROCS; 1 by default, which makes a run nearly repeatable
	LowMemory bool   `json:",omitzero"` // locked memory is scarce

	// There is one listener for Conns, and a ring of RPC servers in which each calls the next.
	// MoreServers counts the servers beyond the first.
	MoreServers int `json:",omitzero"`
	// Settings apply to the listener and the servers.
	Settings  Settings          `json:",omitzero"`
	Sharing   transport.Sharing `json:",omitzero"`
	MaxMemory int               `json:",omitzero"`
	TLS       bool              `json:",omitzero"`
	Trusted   bool              `json:",omitzero"`

	Groups []Group
	// Faults hit the whole device.
	Faults []Fault `json:",omitzero"`
}

// Settings are those of one side.
type Settings struct {
	SendDepth   int      `json:",omitzero"`
	RecvDepth   int      `json:",omitzero"`
	BufferSize  int      `json:",omitzero"`
	Window      int      `json:",omitzero"`
	Credits     int      `json:",omitzero"`
	PeerTimeout Duration `json:",omitzero"`
}

// A Group is some peers that are alike. Each is a Conn or an RPC client.
type Group struct {
	Peers    int
	OneHost  bool     `json:",omitzero"` // they share a process and their paths
	RPC      bool     `json:",omitzero"`
	Server   int      `json:",omitzero"` // modulo the size of the ring
	Messages bool     `json:",omitzero"` // a Conn carries messages, not bytes
	Settings Settings `json:",omitzero"`
	Standby  bool     `json:",omitzero"`
	Links    int      `json:",omitzero"`
	Paths    []Path

	Late   bool     `json:",omitzero"` // they dial only in the calm
	Start  Duration `json:",omitzero"` // when their work starts, after the start of the calm
	Jobs   []Job    // each peer does all of them at the same time
	Faults []Fault  `json:",omitzero"`
}

// A Path has a rate for each peer, in bytes a second, and a one-way delay.
type Path struct {
	Rate  int64
	Delay Duration
}

// A Job is a number of like operations.
type Job struct {
	Kind JobKind
	// Count is the number of operations of each worker.
	Count int
	// Size is the size of each operation's payload.
	Size int `json:",omitzero"`
	// Reply is the size of each operation's answer.
	Reply   int `json:",omitzero"`
	Workers int `json:",omitzero"` // how many operations run at a time
	// Depth is how deeply calls nest.
	Depth   int      `json:",omitzero"`
	Gap     Duration `json:",omitzero"` // the sender's pause after each operation
	Hold    Duration `json:",omitzero"` // the receiver's pause before each operation
	Stopped bool     `json:",omitzero"` // the receiver pauses until the end of the run
	Bulk    bool     `json:",omitzero"` // a call uses Data and Into
	// Timeout limits each call in the storm.
	Timeout Duration `json:",omitzero"`
}

// A JobKind says what a job's operations are.
type JobKind string

// The first three use a peer's Conn, or a stream each. The others are for RPC.
const (
	Upload   JobKind = "upload"
	Download JobKind = "download"
	PingPong JobKind = "ping-pong" // a request, and then its answer
	Call     JobKind = "call"      // with a Depth, each handler calls the next server
	Bounce   JobKind = "bounce"    // each handler calls its caller back
	Callback JobKind = "callback"  // the server calls
	Access   JobKind = "access"    // a write to an export, and a read of it
)

// A Fault happens in the storm. It starts At some time, and lasts For a while.
type Fault struct {
	Kind FaultKind
	// Path picks one of a group's paths, modulo their number.
	Path int      `json:",omitzero"`
	At   Duration `json:",omitzero"`
	For  Duration `json:",omitzero"`
}

// A FaultKind says what a fault does.
type FaultKind string

// The first is for a path or the device, the next four are for a path, and the rest for the device.
const (
	Kill      FaultKind = "kill"
	Silence   FaultKind = "silence"
	Throttle  FaultKind = "throttle"
	Cut       FaultKind = "cut"    // the first of several paths is silent for good
	Vanish    FaultKind = "vanish" // all paths are silent for good
	Lag       FaultKind = "lag"    // completions come late
	Remove    FaultKind = "remove"
	FailCalls FaultKind = "fail calls"
)

// A Duration prints as time.Duration does.
type Duration time.Duration

// MarshalText implements encoding.TextMarshaler.
func (d Duration) MarshalText() ([]byte, error) { return []byte(time.Duration(d).String()), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (d *Duration) UnmarshalText(text []byte) error {
	parsed, err := time.ParseDuration(string(text))
	*d = Duration(parsed)
	return err
}

func (d Duration) round() Duration { return Duration(time.Duration(d).Round(time.Microsecond)) }

func (d Duration) sleep() { time.Sleep(time.Duration(d)) }

// String returns the plan as one line of JSON.
func (p Plan) String() string {
	text, _ := json.Marshal(p) // all its types can be encoded
	return string(text)
}

func (p Plan) clone() Plan {
	p.Faults, p.Groups = slices.Clone(p.Faults), slices.Clone(p.Groups)
	for i := range p.Groups {
		g := &p.Groups[i]
		g.Paths, g.Jobs, g.Faults = slices.Clone(g.Paths), slices.Clone(g.Jobs), slices.Clone(g.Faults)
	}
	return p
}

func (p *Plan) personality() soft.Personality {
	all := soft.Personalities()
	return all[max(0, slices.IndexFunc(all, func(d soft.Personality) bool { return d.Name == p.Device }))]
}

func (p *Plan) maxMemory() int { return cmp.Or(p.MaxMemory, 1<<30) }

func (p *Plan) stormy() bool {
	return len(p.Faults) > 0 || slices.ContainsFunc(p.Groups, func(g Group) bool { return len(g.Faults) > 0 })
}

func (s Settings) peerTimeout() time.Duration {
	return cmp.Or(time.Duration(s.PeerTimeout), 20*time.Second)
}

func (g *Group) suffers(kind FaultKind) bool {
	return slices.ContainsFunc(g.Faults, func(f Fault) bool { return f.Kind == kind })
}

func (g *Group) cut() bool { return len(g.Paths) > 1 && g.suffers(Cut) }

func (g *Group) stopped() bool {
	return slices.ContainsFunc(g.Jobs, func(j Job) bool { return j.Stopped })
}

// worstPath returns the lowest rate and the longest delay among the group's paths.
func (g *Group) worstPath() Path {
	worst := g.Paths[0]
	for _, p := range g.Paths {
		worst = Path{min(worst.Rate, p.Rate), max(worst.Delay, p.Delay)}
	}
	return worst
}

func (p Path) roundTrip() time.Duration { return 2 * time.Duration(p.Delay) }

func (j Job) workers() int { return max(1, j.Workers) }

// flows reports whether the job runs on a Conn or a stream, rather than as calls.
func (j Job) flows() bool { return j.Kind == Upload || j.Kind == Download || j.Kind == PingPong }
