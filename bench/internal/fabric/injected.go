package fabric

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/verbstest"
)

// deviceOption is how a route names its path.
const deviceOption = "?device="

var errDead = errors.New("the path is dead")

// Injected returns n paths on any provider. To the clients each is a device of its own, whose faults
// are injected.
func Injected(base verbs.Provider, n int) *Fabric {
	s := &selector{Provider: base, devices: map[string]*device{}}
	f := &Fabric{Provider: s}
	for i := range n {
		d := &device{name: "path" + strconv.Itoa(i), faults: verbstest.Inject(base)}
		d.faults.SetHook(d.check)
		s.devices[d.name] = d
		f.paths = append(f.paths, d)
	}
	return f
}

// A selector dials through the device that a route names.
type selector struct {
	verbs.Provider
	devices map[string]*device
}

func (s *selector) Resolve(ctx context.Context, addr string, opt verbs.PathOptions) (verbs.Endpoint, error) {
	name := opt.Device
	if name == "" { // on mem:// the option arrives as a part of the name
		addr, name, _ = strings.Cut(addr, deviceOption)
	}
	d := s.devices[name]
	if d == nil {
		return nil, fmt.Errorf("no path is named %q", name)
	}
	opt.Device = ""
	return d.faults.Resolve(ctx, addr, opt)
}

type device struct {
	name   string
	faults *verbstest.Faults
	dead   atomic.Bool
}

func (d *device) route(url string) (string, error) { return url + deviceOption + d.name, nil }
func (d *device) close() error                     { return nil }

// check also fails sends, so that a dial that was under way does not outlive the path.
func (d *device) check(call verbstest.Call) error {
	if d.dead.Load() && (call.Name == "Provider.Resolve" || len(call.Sends) > 0) {
		return errDead
	}
	return nil
}

func (d *device) set(s State) error {
	d.dead.Store(s == Dead)
	switch s {
	case Up:
		d.faults.Restore()
	case Silent:
		d.faults.BlackHoleConnects()
		d.faults.BlackHoleLinks()
	case Dead:
		d.faults.KillLinks()
	}
	return nil
}
