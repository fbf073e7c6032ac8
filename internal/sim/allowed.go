package sim

import (
	"cmp"
	"slices"
	"time"

	"github.com/goxprt/xprt/transport"
)

// This file says how long work may take. It knows only the plan and what the manual promises.

const (
	// multiple is how many times as long as the ideal a peer may take.
	multiple = 3
	// warmUp is the round trips that windows, credits and allowances get to grow.
	warmUp = 12
	// handOver is how long a peer may wait for what others hold and do not use: a tick or two.
	handOver = 2 * time.Second
	// lease is how long a CQ may go unpolled.
	lease = 2 * time.Millisecond

	kib = 1 << 10
	mib = 1 << 20

	smallCall    = 64 * kib // takes one round trip
	streamWindow = 256 * kib
	firstWindow  = mib
	sharedBuffer = 8 * kib

	leanSendBuffers = 32 // of a host or a listener
)

// ringPath joins the RPC servers.
var ringPath = Path{Rate: 1e9, Delay: Duration(50 * time.Microsecond)}

// allowed returns how long one round of a peer's work may take in the calm.
func (p *Plan) allowed(g *Group) time.Duration {
	d := multiple*p.ideal(g) + warmUp*(g.worstPath().roundTrip()+lease)
	if p.shares(g) && p.peersBeside(g, func(*Group) bool { return true }) > 1 {
		d += handOver
	}
	if slices.ContainsFunc(g.Jobs, Job.chains) {
		d += multiple * p.total(p.ringTime)
	}
	if g.RPC && !p.roomy() { // it may have to wait for all the others
		d += handOver + multiple*p.total(func(o *Group) time.Duration { return p.memoryTime(o) + p.ringTime(o) })
	}
	return d
}

// allowedToDial returns how long a late peer may take to connect.
func (p *Plan) allowedToDial(g *Group) time.Duration {
	path := g.worstPath()
	return multiple * (3*path.roundTrip() + lease + path.carry(2*p.frame(g)))
}

// abandoned returns how long the calls that a peer has given up may keep it and its server busy.
func (p *Plan) abandoned(g *Group) time.Duration {
	if slices.ContainsFunc(g.Jobs, func(j Job) bool { return j.Timeout > 0 }) {
		return p.ideal(g)
	}
	return 0
}

// recovery returns how long after the storm's last fault all peers must be as good as new.
func (p *Plan) recovery() time.Duration {
	var longest time.Duration
	for i := range p.Groups {
		g := &p.Groups[i]
		path := g.worstPath()
		d := 3*time.Second + 8*path.roundTrip() + 2*path.carry(p.frame(g)) // back-off, a handshake and a probe
		if g.cut() {
			d += g.Settings.peerTimeout()
		}
		longest = max(longest, d)
	}
	return longest
}

// ideal returns how long a peer's jobs need, one after another.
func (p *Plan) ideal(g *Group) (sum time.Duration) {
	for _, j := range g.Jobs {
		if !j.Stopped {
			sum += p.jobTime(g, j)
		} else {
			sum += p.transfer(g, j, j.lanes()*j.Count*j.Size, 0)
		}
	}
	return sum
}

func (p *Plan) jobTime(g *Group, j Job) time.Duration {
	all := j.Count * j.lanes()
	roundTrip := g.worstPath().roundTrip()
	pauses := time.Duration(j.Gap + j.Hold)
	switch j.Kind {
	case Upload:
		return p.transfer(g, j, all*j.Size, 0) + times(j.Count, pauses+p.announcing(g, j.Size))
	case Download:
		return p.transfer(g, j, 0, all*j.Size) + times(j.Count, pauses+p.announcing(g, j.Size))
	case Access:
		return p.transfer(g, j, all*j.Size, all*j.Size) + times(all/p.atOnce(g, j), pauses+2*roundTrip+2*p.announcing(g, j.Size))
	}
	up, down, crossings := j.Size, j.Reply, 1
	switch j.Kind {
	case Callback:
		up, down = down, up
	case Bounce:
		up, down, crossings = max(up, down), max(up, down), 1+j.Depth
	}
	each := pauses + times(crossings, roundTrip+p.announcing(g, j.Size)+p.announcing(g, j.Reply))
	return p.transfer(g, j, crossings*all*up, crossings*all*down) + times(ceilDiv(all, p.atOnce(g, j)), each)
}

// announcing returns the time that a large payload waits for leave to travel.
func (p *Plan) announcing(g *Group, size int) time.Duration {
	if g.RPC && size > min(smallCall, p.maxMemory()/256) {
		return g.worstPath().roundTrip()
	}
	return 0
}

// atOnce returns how many of a job's calls the credits and the memory let run together.
func (p *Plan) atOnce(g *Group, j Job) int {
	credits := min(cmp.Or(g.Settings.Credits, 512), cmp.Or(p.Settings.Credits, 512))
	return max(1, min(j.lanes(), credits, p.maxMemory()/256/max(1, j.Size, j.Reply)))
}

// transfer returns the time for bytes to and from the server, at the path's rate and a window to a round trip.
func (p *Plan) transfer(g *Group, j Job, up, down int) time.Duration {
	path := g.worstPath()
	windows := float64(up)/float64(p.window(g, j, true)) + float64(down)/float64(p.window(g, j, false))
	return path.carry(up+down) + time.Duration(windows*float64(path.roundTrip()))
}

// window returns the bytes that the settings, the device and a fair share let be on their way.
func (p *Plan) window(g *Group, j Job, up bool) int {
	from, to := g.Settings, p.Settings
	if !up {
		from, to = to, from
	}
	device := p.personality()
	frames := min(cmp.Or(from.SendDepth, 30), cmp.Or(device.MaxQPWR, 1<<14)-1)
	size := p.frame(g)
	if up && p.shares(g) {
		frames, size = min(frames, 3+p.lendable()/(1+p.rivals(g))), min(size, sharedBuffer)
	} else {
		frames = min(frames, cmp.Or(to.RecvDepth, 16))
	}
	frames-- // one is kept for returning credits
	if p.lean() {
		frames = min(frames, max(1, leanSendBuffers/p.senders(g, up)))
	}
	if j.Gap > 0 || !j.flows() {
		size = min(size, max(1, j.Size, j.Reply)) // frames need not be full
	}
	window := min(frames*size, cmp.Or(from.Window, firstWindow), cmp.Or(to.Window, firstWindow))
	if g.RPC && j.flows() {
		window = min(window, streamWindow)
	}
	return window
}

// lendable returns the fewest receives that an SRQ may have to lend.
func (p *Plan) lendable() int {
	if p.lean() {
		return 63
	}
	return min(1024, cmp.Or(p.personality().MaxSRQWR, 1024)) / 4
}

// rivals counts the Conns that may be busy at a listener while one of the group's is, that one included.
func (p *Plan) rivals(g *Group) int {
	return max(1, p.peersBeside(g, func(o *Group) bool {
		over := g.Late && o.Start < g.Start && !o.stopped() && time.Duration(o.Start)+multiple*p.ideal(o) < time.Duration(g.Start)
		return o.busy() && !over
	}))
}

// senders returns how many Conns share their send buffers with one of the group's.
func (p *Plan) senders(g *Group, up bool) int {
	switch {
	case !up:
		return p.rivals(g)
	case g.OneHost:
		return g.Peers * max(1, g.Links)
	}
	return 1
}

// frame returns the largest payload of a message.
func (p *Plan) frame(g *Group) int {
	usual := 64 * kib
	switch {
	case p.lean() && g.RPC:
		usual = 8 * kib
	case p.lean():
		usual = 32 * kib
	}
	return min(cmp.Or(g.Settings.BufferSize, usual), cmp.Or(p.Settings.BufferSize, usual))
}

func (p *Plan) lean() bool { return p.Lean && p.personality().Pinned }

// shares reports whether the group's links may be on an SRQ.
func (p *Plan) shares(g *Group) bool {
	own := 16
	if p.lean() {
		own = 4
	}
	switch {
	case p.personality().NoSRQ, p.Sharing == transport.ShareNever:
		return false
	case p.Sharing == transport.ShareAlways:
		return true
	}
	return 3*(1+p.peersBeside(g, func(*Group) bool { return true })) > own // with a standby, and a link that drains
}

// peersBeside counts the Conns of those groups at g's listener that match.
func (p *Plan) peersBeside(g *Group, match func(*Group) bool) (n int) {
	for i := range p.Groups {
		o := &p.Groups[i]
		if o.RPC == g.RPC && (!g.RPC || p.server(o) == p.server(g)) && match(o) {
			n += o.Peers * max(1, o.Links)
		}
	}
	return n
}

func (p *Plan) server(g *Group) int { return g.Server % (1 + p.MoreServers) }

// busy reports whether the group has a claim to a share of the receives. Idle and chatty peers have none.
func (g *Group) busy() bool {
	return slices.ContainsFunc(g.Jobs, func(j Job) bool { return j.Gap == 0 || j.lanes()*max(j.Size, j.Reply) > sharedBuffer })
}

func (j Job) chains() bool { return j.Kind == Call && j.Depth > 0 }

// ringTime returns how long a peer keeps the servers' own clients busy.
func (p *Plan) ringTime(g *Group) (sum time.Duration) {
	ring := &Group{RPC: true, Settings: p.Settings, Paths: []Path{ringPath}}
	for _, j := range g.Jobs {
		if j.chains() {
			sum += p.jobTime(ring, Job{Kind: Call, Count: j.Count * j.lanes() * j.Depth, Size: j.Size, Reply: j.Reply})
		}
	}
	return sum
}

// memoryTime returns how long a peer may keep others waiting for a server's memory.
func (p *Plan) memoryTime(g *Group) time.Duration {
	switch {
	case !g.RPC:
		return 0
	case g.suffers(Vanish):
		return p.Settings.peerTimeout() + resumeWindow
	}
	return p.ideal(g)
}

// total sums over all peers.
func (p *Plan) total(each func(*Group) time.Duration) (sum time.Duration) {
	for i := range p.Groups {
		sum += times(p.Groups[i].Peers, each(&p.Groups[i]))
	}
	return sum
}

// roomy reports whether the eighth of MaxMemory that is kept for modest peers holds a call of each job. Then
// nobody has to wait for another.
func (p *Plan) roomy() bool { return p.roomFor() <= p.maxMemory() }

// roomFor returns the least MaxMemory that is roomy.
func (p *Plan) roomFor() (sum int) {
	for _, g := range p.Groups {
		for _, j := range g.Jobs {
			if g.RPC {
				sum += g.Peers * j.footprint() * (1 + j.Depth)
			}
		}
	}
	return 10 * sum
}

// footprint returns the memory of one call on one level.
func (j Job) footprint() int { return j.Size + max(j.Size, j.Reply) + kib }

// memoryLimit returns the most that a server may hold. Each level can always run one call, even beyond MaxMemory.
func (p *Plan) memoryLimit() int {
	var largest [maxDepth + 1]int
	for _, g := range p.Groups {
		for _, j := range g.Jobs {
			for level := 0; g.RPC && level <= j.Depth; level++ {
				largest[level] = max(largest[level], j.footprint())
			}
		}
	}
	reserve := 0
	for _, size := range largest {
		reserve += size
	}
	return p.maxMemory() + max(0, reserve-p.maxMemory()/8)
}

func (p Path) carry(bytes int) time.Duration {
	return time.Duration(float64(bytes) / float64(p.Rate) * float64(time.Second))
}

func times(n int, d time.Duration) time.Duration { return time.Duration(n) * d }

func ceilDiv(a, b int) int { return (a + b - 1) / b }
