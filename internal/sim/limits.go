package sim

import (
	"cmp"
	"slices"
	"time"

	"github.com/goxprt/xprt/transport"
)

// This file says how long work may take, and how much memory. It uses only the plan and what the
// manual promises, never the library's own constants, so that a mistake there cannot excuse itself.

const (
	// multiple is how many times as long as the ideal a peer may take.
	multiple = 3
	// warmUp is how many round trips windows, credits and allowances get to grow.
	warmUp = 12
	// reclaimTime is how long a peer may wait for buffers that others hold and do not use: a tick or
	// two.
	reclaimTime = 2 * time.Second
	// lease is how long a CQ may go unpolled.
	lease = 2 * time.Millisecond

	kib = 1 << 10
	mib = 1 << 20

	smallCall    = 64 * kib // the largest payload that takes one round trip
	streamWindow = 256 * kib
	firstWindow  = mib
	sharedBuffer = 8 * kib

	lowMemorySendBuffers = 32 // the large send buffers of a host or a listener
)

// ringPath joins the RPC servers.
var ringPath = Path{Rate: 1e9, Delay: Duration(50 * time.Microsecond)}

// allowed returns how long one round of a peer's work may take in the calm.
func (p *Plan) allowed(g *Group) time.Duration {
	d := multiple*p.ideal(g) + warmUp*(g.worstPath().roundTrip()+lease)
	if p.usesSRQ(g) && p.peersBeside(g, func(*Group) bool { return true }) > 1 {
		d += reclaimTime
	}
	if slices.ContainsFunc(g.Jobs, Job.chains) {
		d += multiple * p.total(p.ringTime)
	}
	if g.RPC && !p.memoryIsAmple() { // it may have to wait for all the others
		d += reclaimTime + multiple*p.total(func(o *Group) time.Duration { return p.memoryTime(o) + p.ringTime(o) })
	}
	return d
}

// allowedToDial returns how long a late peer may take to connect.
func (p *Plan) allowedToDial(g *Group) time.Duration {
	path := g.worstPath()
	return multiple * (3*path.roundTrip() + lease + path.sendTime(2*p.frame(g)))
}

// abandonedTime returns how long the calls that a peer has given up may keep it and its server busy.
func (p *Plan) abandonedTime(g *Group) time.Duration {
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
		d := 3*time.Second + 8*path.roundTrip() + 2*path.sendTime(p.frame(g)) // back-off, a handshake and a probe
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
			sum += p.transfer(g, j, j.workers()*j.Count*j.Size, 0)
		}
	}
	return sum
}

func (p *Plan) jobTime(g *Group, j Job) time.Duration {
	all := j.Count * j.workers()
	roundTrip := g.worstPath().roundTrip()
	pauses := time.Duration(j.Gap + j.Hold)
	switch j.Kind {
	case Upload:
		return p.transfer(g, j, all*j.Size, 0) + times(j.Count, pauses+p.grantWait(g, j.Size))
	case Download:
		return p.transfer(g, j, 0, all*j.Size) + times(j.Count, pauses+p.grantWait(g, j.Size))
	case Access:
		return p.transfer(g, j, all*j.Size, all*j.Size) + times(all/p.atOnce(g, j), pauses+2*roundTrip+2*p.grantWait(g, j.Size))
	}
	up, down, crossings := j.Size, j.Reply, 1
	switch j.Kind {
	case Callback:
		up, down = down, up
	case Bounce:
		up, down, crossings = max(up, down), max(up, down), 1+j.Depth
	}
	each := pauses + times(crossings, roundTrip+p.grantWait(g, j.Size)+p.grantWait(g, j.Reply))
	return p.transfer(g, j, crossings*all*up, crossings*all*down) + times(ceilDiv(all, p.atOnce(g, j)), each)
}

// grantWait returns the time that a large payload waits before it may be sent.
func (p *Plan) grantWait(g *Group, size int) time.Duration {
	if g.RPC && size > min(smallCall, p.maxMemory()/256) {
		return g.worstPath().roundTrip()
	}
	return 0
}

// atOnce returns how many of a job's calls the credits and the memory let run together.
func (p *Plan) atOnce(g *Group, j Job) int {
	credits := min(cmp.Or(g.Settings.Credits, 512), cmp.Or(p.Settings.Credits, 512))
	return max(1, min(j.workers(), credits, p.maxMemory()/256/max(1, j.Size, j.Reply)))
}

// transfer returns the time to move bytes to and from the server, limited by the path's rate and by
// one window in each round trip.
func (p *Plan) transfer(g *Group, j Job, up, down int) time.Duration {
	path := g.worstPath()
	windows := float64(up)/float64(p.window(g, j, true)) + float64(down)/float64(p.window(g, j, false))
	return path.sendTime(up+down) + time.Duration(windows*float64(path.roundTrip()))
}

// window returns how many bytes the settings, the device and a fair share allow to be in flight.
func (p *Plan) window(g *Group, j Job, up bool) int {
	from, to := g.Settings, p.Settings
	if !up {
		from, to = to, from
	}
	device := p.personality()
	frames := min(cmp.Or(from.SendDepth, 30), cmp.Or(device.MaxQPWR, 1<<14)-1)
	size := p.frame(g)
	if up && p.usesSRQ(g) {
		frames, size = min(frames, 3+p.sparePerSRQ()/(1+p.busyConns(g))), min(size, sharedBuffer)
	} else {
		frames = min(frames, cmp.Or(to.RecvDepth, 16))
	}
	frames-- // one is kept for returning credits
	if p.lowMemory() {
		frames = min(frames, max(1, lowMemorySendBuffers/p.senders(g, up)))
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

// sparePerSRQ returns the fewest receives that an SRQ may have for its links to borrow.
func (p *Plan) sparePerSRQ() int {
	if p.lowMemory() {
		return 63
	}
	return min(1024, cmp.Or(p.personality().MaxSRQWR, 1024)) / 4
}

// busyConns counts the Conns that may be busy at a listener while one of the group's is, that one
// included.
func (p *Plan) busyConns(g *Group) int {
	return max(1, p.peersBeside(g, func(o *Group) bool {
		over := g.Late && o.Start < g.Start && !o.stopped() && time.Duration(o.Start)+multiple*p.ideal(o) < time.Duration(g.Start)
		return o.busy() && !over
	}))
}

// senders returns how many Conns share their send buffers with one of the group's.
func (p *Plan) senders(g *Group, up bool) int {
	switch {
	case !up:
		return p.busyConns(g)
	case g.OneHost:
		return g.Peers * max(1, g.Links)
	}
	return 1
}

// frame returns the largest payload of a message.
func (p *Plan) frame(g *Group) int {
	usual := 64 * kib
	switch {
	case p.lowMemory() && g.RPC:
		usual = 8 * kib
	case p.lowMemory():
		usual = 32 * kib
	}
	return min(cmp.Or(g.Settings.BufferSize, usual), cmp.Or(p.Settings.BufferSize, usual))
}

func (p *Plan) lowMemory() bool { return p.LowMemory && p.personality().Pinned }

// usesSRQ reports whether the group's links may be on an SRQ.
func (p *Plan) usesSRQ(g *Group) bool {
	own := 16
	if p.lowMemory() {
		own = 4
	}
	switch {
	case p.personality().NoSRQ, p.Sharing == transport.ShareNever:
		return false
	case p.Sharing == transport.ShareAlways:
		return true
	}
	return 3*(1+p.peersBeside(g, func(*Group) bool { return true })) > own // each Conn may also have a standby and a link that drains
}

// peersBeside counts the Conns at g's listener whose groups match.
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

// busy reports whether the group is entitled to a fair share of the receives. Peers that are idle, or
// send only occasional small messages, are not.
func (g *Group) busy() bool {
	return slices.ContainsFunc(g.Jobs, func(j Job) bool { return j.Gap == 0 || j.workers()*max(j.Size, j.Reply) > sharedBuffer })
}

func (j Job) chains() bool { return j.Kind == Call && j.Depth > 0 }

// ringTime returns how long a peer keeps the servers' own clients busy.
func (p *Plan) ringTime(g *Group) (sum time.Duration) {
	ring := &Group{RPC: true, Settings: p.Settings, Paths: []Path{ringPath}}
	for _, j := range g.Jobs {
		if j.chains() {
			sum += p.jobTime(ring, Job{Kind: Call, Count: j.Count * j.workers() * j.Depth, Size: j.Size, Reply: j.Reply})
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

// memoryIsAmple reports whether the eighth of MaxMemory that is kept for light users holds one call of
// each job. Then nobody has to wait for another.
func (p *Plan) memoryIsAmple() bool { return p.ampleMemory() <= p.maxMemory() }

// ampleMemory returns the least MaxMemory for which memoryIsAmple holds.
func (p *Plan) ampleMemory() (sum int) {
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

// sendTime returns how long the bytes take at the path's rate.
func (p Path) sendTime(bytes int) time.Duration {
	return time.Duration(float64(bytes) / float64(p.Rate) * float64(time.Second))
}

func times(n int, d time.Duration) time.Duration { return time.Duration(n) * d }

func ceilDiv(a, b int) int { return (a + b - 1) / b }
