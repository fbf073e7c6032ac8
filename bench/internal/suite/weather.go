package suite

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/goxprt/xprt/bench/internal/fabric"
	"github.com/goxprt/xprt/transport"
)

const (
	// soakPaths is enough for a link and its standby to fail together, and leave a way.
	soakPaths = 3
	// briefFault spans a dialer's patience, so that paths return at every stage of being left.
	briefFault = 30 * time.Millisecond
	// longFault ends a fault whose dialers have nowhere to go.
	longFault = time.Second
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
	users := c.usersOf(hit)
	if users == 0 && random.IntN(4) != 0 { // standbys alone are hit less often
		return nil
	}
	for _, i := range hit {
		state := fabric.Silent
		if random.IntN(2) == 0 {
			state = fabric.Dead
		}
		err = errors.Join(err, c.fabric.Set(i, state))
	}
	if brief {
		time.Sleep(time.Duration(random.Int64N(int64(briefFault))))
	} else {
		// Waiting for some of the users, and not for a time, suits a device of any speed.
		stay := random.IntN(users/2 + 1)
		for began := time.Now(); c.usersOf(hit) > stay && time.Since(began) < longFault && !c.stopping.Load(); {
			time.Sleep(2 * time.Millisecond)
		}
	}
	for _, i := range hit {
		err = errors.Join(err, c.fabric.Set(i, fabric.Up))
	}
	return err
}

// usersOf counts the active links on some paths.
func (c *churn) usersOf(indexes []int) (links int) {
	for _, t := range c.travellers {
		paths := t.paths()
		for _, i := range indexes {
			links += activeOn(paths, t.routes[i])
		}
	}
	return links
}
