package rpc

import "github.com/goxprt/xprt/internal/resume"

// A session is the tie between a client and a server on links. [resume.Session] documents the methods. Only Serial
// and SetHeld are called under the engine's lock.
type session interface {
	Serial() uint64
	Stats() resume.Stats
	Paths() []resume.PathStats
	SetHeld(bytes int64)
	Reconnect()
	End(err error)
	Done() <-chan struct{}
}
