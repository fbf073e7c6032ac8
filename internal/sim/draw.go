package sim

import (
	"math"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs/soft"
)

const (
	maxPeers   = 100
	maxDepth   = 7 // deeper calls share a level
	maxPayload = 8 * mib

	slowest, fastest  = 100e3, 10e9 // bytes a second
	nearest, farthest = 10 * time.Microsecond, 200 * time.Millisecond

	// longestFault leaves a peer time to come back within the resume window.
	longestFault = 6 * time.Second
	shortTimeout = Duration(5 * time.Second)
	resumeWindow = 30 * time.Second
)

// Draw returns the plan of a seed.
//
// Bugs hide in extremes that independent choices seldom reach together. So a plan starts from a theme,
// which stresses one resource, and gets random peers, settings and faults on top.
func Draw(seed uint64) Plan {
	d := generator{rand.New(rand.NewPCG(seed, 0)), &Plan{}}
	p := d.plan
	if d.chance(0.5) {
		p.Device = pick(d, soft.Personalities()...).Name
		p.LowMemory = p.personality().Pinned && d.chance(0.5)
	}
	if d.chance(0.05) {
		p.Procs = pick(d, 2, 4, 16)
	}
	p.Settings, p.Trusted, p.TLS = d.settings(), d.chance(0.3), d.chance(0.1)
	p.Sharing = pick(d, transport.ShareAuto, transport.ShareAuto, transport.ShareAlways, transport.ShareNever)
	p.MoreServers = pick(d, 0, 0, 1, 2)

	for range pick(d, 0, 0, 1, 1, 2) {
		d.add(d.anyGroup(300 * kib))
	}
	pick(d, d.mixture, d.mixture, d.contendedSRQ, d.slowPaths, d.flapping, d.hogs, d.nesting)()
	if d.chance(0.7) {
		d.storm()
	}
	return *p
}

// A generator draws one plan.
type generator struct {
	*rand.Rand
	plan *Plan
}

func pick[T any](d generator, from ...T) T { return from[d.IntN(len(from))] }

func (d generator) chance(p float64) bool { return d.Float64() < p }

// logUniform returns a number from lo to hi, with each order of magnitude as likely as another.
func (d generator) logUniform(lo, hi float64) float64 { return lo * math.Pow(hi/lo, d.Float64()) }

func (d generator) number(lo, hi int) int {
	return min(hi, int(d.logUniform(float64(lo), float64(hi+1))))
}

func (d generator) duration(lo, hi time.Duration) Duration {
	return Duration(d.logUniform(float64(lo), float64(hi))).round()
}

// size returns a payload's size, often one close to a threshold in the library.
func (d generator) size(most int) int {
	if edge := pick(d, 512, 4*kib, 8*kib, 16*kib, 64*kib, 68*kib, 256*kib, mib) + d.IntN(81) - 40; edge <= most && d.chance(0.25) {
		return edge
	}
	return max(d.number(1, most), d.number(1, most))
}

// add adds a group, with as many peers as there is room for.
func (d generator) add(g Group) {
	room := maxPeers
	if d.plan.lowMemory() {
		room /= 4
	}
	for _, o := range d.plan.Groups {
		room -= o.Peers
	}
	if g.Peers = min(g.Peers, room); g.Peers > 0 {
		d.plan.Groups = append(d.plan.Groups, g)
	}
}

func (d generator) settings() (s Settings) {
	if d.chance(0.6) {
		return s
	}
	deepest := 64
	if most := d.plan.personality().MaxQPWR; most > 0 {
		deepest = most - 1
	}
	sometimes := func(n int) int { return pick(d, 0, 0, n) }
	s.SendDepth, s.RecvDepth = sometimes(d.number(4, deepest)), sometimes(d.number(4, min(deepest, 24)))
	s.BufferSize, s.Window = sometimes(d.number(2*kib, 64*kib)), sometimes(d.number(4*kib, 2*mib))
	s.Credits = sometimes(d.number(1, 32))
	s.PeerTimeout = pick(d, 0, 0, shortTimeout)
	return s
}

func (d generator) path() Path {
	return Path{Rate: int64(d.logUniform(slowest, fastest)), Delay: d.duration(nearest, farthest)}
}

// group returns one peer with no work yet.
func (d generator) group(rpc bool, path func() Path) Group {
	g := Group{Peers: 1, RPC: rpc, Settings: d.settings(), Paths: []Path{path()}, Standby: d.chance(0.25), Late: d.chance(0.1)}
	if d.chance(0.3) {
		g.Paths = append(g.Paths, pick(d, path, d.path)())
	}
	if rpc {
		g.Server, g.Links = d.IntN(1+d.plan.MoreServers), pick(d, 0, 0, 0, 0, 2, 3)
	} else {
		g.Messages = d.chance(0.3)
	}
	return g
}

// anyGroup returns peers that move about that many bytes in all.
func (d generator) anyGroup(bytes int) Group {
	g := d.group(d.chance(0.6), d.path)
	g.Peers, g.OneHost = pick(d, 1, 1, 1, 2, 3), d.chance(0.5)
	kinds := pick(d, []JobKind{Upload}, []JobKind{Download}, []JobKind{Upload, Download}, []JobKind{PingPong})
	if g.RPC {
		kinds = nil
		for range 1 + d.IntN(3) {
			kinds = append(kinds, pick(d, Call, Call, Call, Bounce, Callback, Access, Upload, Download, PingPong))
		}
	}
	bytes = min(bytes/g.Peers, 4*int(g.worstPath().Rate)) / len(kinds)
	for _, kind := range kinds {
		j := d.job(kind, bytes, 24/g.Peers)
		j.Stopped = (kind == Upload || kind == Download) && d.chance(0.15)
		g.Jobs = append(g.Jobs, j)
	}
	return g
}

// job returns a job with up to about that many bytes and operations.
func (d generator) job(kind JobKind, bytes, operations int) Job {
	j := Job{Kind: kind}
	if kind == Bounce || kind == Call && d.chance(0.25) {
		j.Depth = d.number(1, maxDepth)
		bytes, operations = bytes/(1+j.Depth), 1+operations/(1+j.Depth)
	}
	j.Size = d.size(min(bytes, maxPayload))
	if kind != Upload && kind != Download && kind != Access {
		j.Reply = d.size(min(bytes, maxPayload))
	}
	operations = max(1, min(operations, bytes/(j.Size+j.Reply)))
	if !j.flows() {
		j.Workers, j.Bulk = d.number(1, operations), d.chance(0.5)
		j.Timeout = pick(d, 0, 0, 0, d.duration(nearest, time.Second))
	}
	j.Count = max(1, operations/j.workers())
	if d.chance(0.15) {
		j.Gap = d.duration(nearest, 3*time.Second/time.Duration(j.Count))
	}
	if !j.chains() && kind != Access && d.chance(0.15) {
		j.Hold = d.duration(nearest, 3*time.Second/time.Duration(j.Count))
	}
	return j
}

// stream returns an upload or a download of about that many bytes.
func (d generator) stream(kind JobKind, bytes int) Job {
	size := d.number(max(1, bytes/64), bytes)
	return Job{Kind: kind, Count: bytes / size, Size: size}
}

// mixture is the theme of peers of any kind, now and then with payloads of megabytes.
func (d generator) mixture() {
	d.add(d.anyGroup(pick(d, mib, mib, 2*mib, 2*mib, maxPayload)))
	for range d.IntN(3) {
		d.add(d.anyGroup(500 * kib))
	}
}

// contendedSRQ is the theme of a few busy peers on an SRQ, beside many that send small messages or were busy
// earlier.
func (d generator) contendedSRQ() {
	rpc := d.chance(0.3)
	far := func() Path {
		return Path{Rate: int64(d.logUniform(10e6, fastest)), Delay: d.duration(10*time.Millisecond, farthest)}
	}
	p := d.plan
	p.Sharing, p.MoreServers = transport.ShareAlways, 0
	if d.chance(0.6) { // an SRQ that a few can empty
		p.Device, p.LowMemory, p.Settings, p.Groups = pick(d, "purging", "iwarp", "lingering"), true, Settings{}, nil
	}

	many := Group{Peers: pick(d, 4, 6, 8, 10, 12, 16, 24, 40), OneHost: d.chance(0.9), RPC: rpc, Paths: []Path{d.path()}}
	if d.chance(0.05) {
		many.Peers = maxPeers
	}
	chatter := Job{Kind: pick(d, Upload, PingPong), Count: min(40, 400/many.Peers), Size: d.number(1, 2*kib), Reply: 1}
	chatter.Gap = d.duration(8*time.Second, 20*time.Second) / Duration(chatter.Count)
	many.Jobs = []Job{chatter}
	if d.chance(0.6) {
		many.Paths, many.Jobs = []Path{far()}, []Job{d.stream(Upload, 4*mib/many.Peers)}
	}
	busy := d.group(rpc, far)
	busy.Peers, busy.Late = pick(d, 1, 1, 2, 4), d.chance(0.8)
	busy.Start, busy.Jobs = d.duration(time.Second, 6*time.Second), []Job{d.stream(Upload, 3*mib/busy.Peers)}
	d.add(busy)
	d.add(many)
	if n := len(p.Groups); many.busy() && d.chance(0.7) {
		p.Groups[n-2].Start += Duration(multiple * p.ideal(&p.Groups[n-1])).round()
	}
}

// slowPaths is the theme of transfers that outlast the time-outs, on paths that may be watched for
// silence.
func (d generator) slowPaths() {
	g := d.group(d.chance(0.5), func() Path {
		return Path{Rate: int64(d.logUniform(slowest, 3e6)), Delay: d.duration(nearest, farthest)}
	})
	g.Standby = d.chance(0.5)
	if d.chance(0.3) {
		d.plan.Settings.PeerTimeout = shortTimeout
	}
	bytes := d.number(500*kib, 3*mib)
	j := d.stream(pick(d, Upload, Download), bytes)
	if g.RPC && d.chance(0.8) {
		j = pick(d, Job{Kind: Call, Size: bytes}, Job{Kind: Call, Reply: bytes}, Job{Kind: Callback, Size: bytes}, Job{Kind: Access, Size: bytes / 2})
		j.Count, j.Workers, j.Bulk = 1, pick(d, 1, 1, 2, 8), d.chance(0.5)
		j.Size, j.Reply = j.Size/j.Workers, j.Reply/j.Workers
	}
	g.Jobs = []Job{j}
	d.add(g)
}

// flapping is the theme of distant peers that lose their links again and again, so that timers fire in
// mid-handshake.
func (d generator) flapping() {
	for range 2 + d.IntN(5) {
		g := d.group(d.chance(0.2), func() Path {
			return Path{Rate: int64(d.logUniform(1e6, fastest)), Delay: d.duration(50*time.Millisecond, farthest)}
		})
		g.Late = false
		for _, kind := range pick(d, []JobKind{PingPong}, []JobKind{Upload, Download}, []JobKind{Upload, Download}) {
			j := Job{Kind: kind, Count: d.number(10, 30), Size: d.size(8 * kib), Reply: 1}
			j.Gap = d.duration(2*time.Second, 4*time.Second) / Duration(j.Count)
			g.Jobs = append(g.Jobs, j)
		}
		for range d.number(1, 4) {
			g.Faults = append(g.Faults, Fault{Kind: Kill, Path: d.IntN(2), At: d.duration(100*time.Millisecond, 2*time.Second)})
		}
		d.add(g)
	}
}

// hogs is the theme of peers that want all of a server's memory and keep it, beside a light user.
func (d generator) hogs() {
	p := d.plan
	p.MoreServers, p.Settings.Credits = 0, 0
	p.Groups = slices.DeleteFunc(p.Groups, func(g Group) bool { return g.RPC })
	light := d.group(true, d.path)
	light.Start = d.duration(100*time.Millisecond, time.Second)
	light.Jobs = []Job{{Kind: Call, Count: d.number(1, 6), Size: d.number(30*kib, 120*kib), Bulk: d.chance(0.5)}}
	d.add(light)

	hog := Job{Kind: Call, Count: 1, Size: d.number(40*kib, 100*kib), Bulk: true, Stopped: d.chance(0.6)}
	if !hog.Stopped {
		hog.Hold = d.duration(time.Second, 5*time.Second)
	}
	near := Path{Rate: int64(d.logUniform(100e6, fastest)), Delay: d.duration(nearest, time.Millisecond)}
	d.add(Group{Peers: pick(d, 1, 1, 2), RPC: true, Late: true, Paths: []Path{near}, Jobs: []Job{hog}})
	p.MaxMemory = p.ampleMemory()
	hogs := &p.Groups[len(p.Groups)-1]
	hogs.Jobs[0].Workers = 1 + p.MaxMemory/hog.Size/hogs.Peers
}

// nesting is the theme of more nested calls than the credits or the memory hold.
func (d generator) nesting() {
	p := d.plan
	p.Settings.Credits = pick(d, 0, 1, 2, 4)
	for range 1 + d.IntN(2) {
		g := d.group(true, d.path)
		j := Job{Kind: pick(d, Call, Call, Bounce), Count: d.number(1, 2), Workers: d.number(2, 6), Depth: d.number(1, maxDepth), Bulk: d.chance(0.5)}
		most := min(150*kib, 2*mib/(j.Count*j.Workers*(1+j.Depth)))
		j.Size, j.Reply = pick(d, most, d.size(most)), d.size(most)
		g.Jobs = []Job{j}
		d.add(g)
	}
	if p.Settings.Credits == 0 || d.chance(0.3) {
		p.MaxMemory = d.number(256*kib, 2*mib)
		// If one call is more than a fair share, a peer that keeps it for good leaves nothing for
		// others.
		p.Groups = slices.DeleteFunc(p.Groups, func(g Group) bool { return g.RPC && g.stopped() })
	}
}

// storm adds faults, at times when the peers that they hit are at work.
func (d generator) storm() {
	p := d.plan
	during := func(g *Group) Duration {
		return Duration(d.Float64() * float64(min(p.ideal(g), 10*time.Second))).round()
	}
	for range d.number(1, 6) {
		g := &p.Groups[d.IntN(len(p.Groups))]
		f := Fault{At: during(g), For: d.duration(100*time.Microsecond, longestFault)}
		f.Kind = pick(d, Kill, Kill, Kill, Silence, Silence, Throttle, Cut, Vanish, Lag, Remove, FailCalls)
		switch {
		case g.Late, f.Kind == Cut && len(g.Paths) == 1, f.Kind == Vanish && d.chance(0.5):
		case f.Kind == Lag, f.Kind == Remove, f.Kind == FailCalls, f.Kind == Kill && d.chance(0.2):
			f.For = min(f.For, Duration(time.Second))
			p.Faults = append(p.Faults, f)
		default:
			f.Path = d.IntN(len(g.Paths))
			g.Faults = append(g.Faults, f)
		}
	}
}
