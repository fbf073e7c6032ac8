// Package fabric lays several paths between clients and a server, and makes them fail.
package fabric

import (
	"errors"
	"strings"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs"
)

// A State is how a path treats traffic.
type State string

// These are the states of a path.
const (
	Up     State = "up"
	Silent State = "silent" // nothing passes, and nobody is told
	Dead   State = "dead"   // links end with an error, and dials fail
)

// A path leads to any number of servers.
type path interface {
	// route returns what to dial for the server at url.
	route(url string) (string, error)
	set(State) error
	close() error
}

// A Fabric is a set of paths, which start out Up. It counts its clients' moves between them.
type Fabric struct {
	// Provider, if not nil, is the one that clients must dial with.
	Provider verbs.Provider

	paths    []path
	moves    atomic.Uint64
	silences atomic.Uint64
}

// Len returns the number of paths.
func (f *Fabric) Len() int { return len(f.paths) }

// Routes returns, for each path, what to dial for the server at url.
func (f *Fabric) Routes(url string) ([]string, error) {
	var routes []string
	for _, p := range f.paths {
		route, err := p.route(url)
		if err != nil {
			return nil, err
		}
		routes = append(routes, route)
	}
	return routes, nil
}

// Set changes the state of path i.
func (f *Fabric) Set(i int, s State) error { return f.paths[i].set(s) }

// Close frees the paths, after their clients.
func (f *Fabric) Close() (err error) {
	for _, p := range f.paths {
		err = errors.Join(err, p.close())
	}
	return err
}

// Moves are counts of what the clients have reported.
type Moves struct {
	// All counts the times that traffic went to another path, or that one of several links was lost.
	All uint64 `json:"all"`
	// Silences counts the links that were left because they had gone silent.
	Silences uint64 `json:"silences"`
}

// Since returns the moves made after earlier.
func (m Moves) Since(earlier Moves) Moves {
	return Moves{m.All - earlier.All, m.Silences - earlier.Silences}
}

// Moves returns the counts so far. A nil Fabric has none.
func (f *Fabric) Moves() Moves {
	if f == nil {
		return Moves{}
	}
	return Moves{f.moves.Load(), f.silences.Load()}
}

// OnChange is for the clients' Config.
func (f *Fabric) OnChange(c transport.Change) {
	if c.Kind == transport.Moved || c.Kind == transport.Switched {
		f.moves.Inc()
	}
	if c.Kind == transport.LinkLost && c.Cause != nil && strings.Contains(c.Cause.Error(), "went silent") {
		f.silences.Inc()
	}
}
