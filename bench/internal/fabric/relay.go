package fabric

import "github.com/goxprt/xprt/internal/cable"

// Relays returns a path for each rate, through TCP relays on this host. A rate is in bytes a second
// each way, for all of a path's links together; 0 means no limit.
func Relays(rates ...int) *Fabric {
	f := new(Fabric)
	for _, rate := range rates {
		f.paths = append(f.paths, relay{cable.WithRate(rate)})
	}
	return f
}

type relay struct{ *cable.Cable }

func (r relay) route(url string) (string, error) { return r.Route(url) }
func (r relay) close() error                     { return r.Close() }

func (r relay) set(s State) error {
	switch s {
	case Up:
		r.Mend()
	case Silent:
		r.Silence()
	case Dead:
		r.Cut()
	}
	return nil
}
