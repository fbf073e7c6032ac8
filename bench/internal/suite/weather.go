package suite

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/goxprt/xprt/bench/internal/fabric"
	"github.com/goxprt/xprt/transport"
)

const (
	// soakPaths is enough for a link and its standby to fail together, and leave a way.
	soakPaths = 3
	// briefFault spans a link's time-out, so that paths return at every stage of being left.
	briefFault = 30 * time.Millisecond
	// longFault ends a fault that some dialers are slow to leave.
	longFault = time.Second
	// silentOneIn makes long silences the rarer fault. Some dialers take twenty times as long to leave one.
	silentOneIn = 12
	// lookPerDialer spaces the looks at where the dialers are, which would else take a processor.
	lookPerDialer = 100 * time.Microsecond
)

// A traveller is a dialer on a churn's paths.
type traveller struct {
	paths  func() []transport.PathStats
	routes []string
}

// weather has paths go silent, die and return, until the churn stops.
func (c *churn) weather(ctx context.Context) error {
	random := rand.New(rand.NewPCG(c.seed, ^uint64(0)))
	for !c.stopping.Load() && ctx.Err() == nil {
		if err := c.strike(random); err != nil {
			return err
		}
		time.Sleep(time.Duration(random.Int64N(int64(briefFault / 3))))
	}
	return nil
}

// strike fails one path, or now and then several at once, and brings them back.
func (c *churn) strike(random *rand.Rand) (err error) {
	hit := random.Perm(c.fabric.Len())
	brief := random.IntN(4) == 0
	switch {
	case brief:
		hit = hit[:1+random.IntN(len(hit))]
	case random.IntN(8) == 0:
		hit = hit[:len(hit)-1]
	default:
		hit = hit[:1]
	}
	users := c.dependOn(hit)
	if random.IntN(len(c.travellers)+1) > users+len(c.travellers)/8 { // mostly strike where the traffic is
		return nil
	}
	// A short run must see a silence that lasts, too.
	first := !brief && c.fabric.Moves().Silences == 0
	for _, i := range hit {
		state := fabric.Dead
		if first || random.IntN(silentOneIn) == 0 || brief && random.IntN(2) == 0 {
			state = fabric.Silent
		}
		err = errors.Join(err, c.fabric.Set(i, state))
	}
	if brief {
		time.Sleep(time.Duration(random.Int64N(int64(briefFault))))
	} else {
		// Waiting for the users, and not for a time, suits a device of any speed.
		for began := time.Now(); time.Since(began) < longFault && !c.stopping.Load(); {
			if time.Sleep(time.Duration(len(c.travellers)) * lookPerDialer); c.dependOn(hit) == 0 {
				break
			}
		}
	}
	for _, i := range hit {
		err = errors.Join(err, c.fabric.Set(i, fabric.Up))
	}
	return err
}

// nap follows a burst or a call. It leaves the processors some time: a peer that is overloaded is slow on
// every path, and is rightly not left.
func (c *churn) nap(random *rand.Rand) {
	if c.fabric != nil && random.IntN(4) == 0 {
		time.Sleep(time.Duration(random.Int64N(int64(c.conns) * int64(c.napPerConn))))
	}
}

// dependOn counts the dialers that have no active link but on some paths.
func (c *churn) dependOn(indexes []int) (dialers int) {
	for _, t := range c.travellers {
		paths, elsewhere := t.paths(), 0
		for i, route := range t.routes {
			if !slices.Contains(indexes, i) {
				elsewhere += statsOf(paths, route).Active
			}
		}
		if elsewhere == 0 {
			dialers++
		}
	}
	return dialers
}
