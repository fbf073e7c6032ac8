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
	// checkGapPerDialer spaces the checks of which paths the dialers use, which would otherwise take a processor.
	checkGapPerDialer = 100 * time.Microsecond
)

// A dialer is a Conn or an RPC client that uses a soakRun's paths.
type dialer struct {
	paths  func() []transport.PathStats
	routes []string
}

// injectFaults has paths go silent, die and return, until the soakRun stops.
func (r *soakRun) injectFaults(ctx context.Context) error {
	random := rand.New(rand.NewPCG(r.seed, ^uint64(0)))
	for !r.stopping.Load() && ctx.Err() == nil {
		if err := r.failPaths(random); err != nil {
			return err
		}
		time.Sleep(time.Duration(random.Int64N(int64(briefFault / 3))))
	}
	return nil
}

// failPaths fails one path, or now and then several at once, and brings them back.
func (r *soakRun) failPaths(random *rand.Rand) (err error) {
	hit := random.Perm(r.fabric.Len())
	brief := random.IntN(4) == 0
	switch {
	case brief:
		hit = hit[:1+random.IntN(len(hit))]
	case random.IntN(8) == 0:
		hit = hit[:len(hit)-1]
	default:
		hit = hit[:1]
	}
	users := r.dialersOnlyOn(hit)
	if random.IntN(len(r.dialers)+1) > users+len(r.dialers)/8 { // mostly fail the paths that carry traffic
		return nil
	}
	// A short run must see a silence that lasts, too.
	first := !brief && r.fabric.Moves().Silences == 0
	for _, i := range hit {
		state := fabric.Dead
		if first || random.IntN(silentOneIn) == 0 || brief && random.IntN(2) == 0 {
			state = fabric.Silent
		}
		err = errors.Join(err, r.fabric.Set(i, state))
	}
	if brief {
		time.Sleep(time.Duration(random.Int64N(int64(briefFault))))
	} else {
		// Waiting for the users, and not for a time, suits a device of any speed.
		for began := time.Now(); time.Since(began) < longFault && !r.stopping.Load(); {
			if time.Sleep(time.Duration(len(r.dialers)) * checkGapPerDialer); r.dialersOnlyOn(hit) == 0 {
				break
			}
		}
	}
	for _, i := range hit {
		err = errors.Join(err, r.fabric.Set(i, fabric.Up))
	}
	return err
}

// nap follows a burst or a call. It leaves the processors some time: a peer that is overloaded is slow on
// every path, and is rightly not left.
func (r *soakRun) nap(random *rand.Rand) {
	if r.fabric != nil && random.IntN(4) == 0 {
		time.Sleep(time.Duration(random.Int64N(int64(r.conns) * int64(r.napPerConn))))
	}
}

// dialersOnlyOn counts the dialers whose active links are all on the given paths.
func (r *soakRun) dialersOnlyOn(indexes []int) (n int) {
	for _, d := range r.dialers {
		paths, elsewhere := d.paths(), 0
		for i, route := range d.routes {
			if !slices.Contains(indexes, i) {
				elsewhere += statsOf(paths, route).Active
			}
		}
		if elsewhere == 0 {
			n++
		}
	}
	return n
}
