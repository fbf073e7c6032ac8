package resume

import (
	"context"
	"log/slog"
	"net"
	"sync"
)

// A ChangeKind says what happened to a session. Package transport documents the values.
type ChangeKind string

// Kinds of change.
const (
	Connected   ChangeKind = "connected"
	LinkLost    ChangeKind = "link lost"
	Resumed     ChangeKind = "resumed"
	Moved       ChangeKind = "moved"
	Switched    ChangeKind = "switched"
	DrainFailed ChangeKind = "drain failed"
	Closed      ChangeKind = "closed"
)

// A Change reports a change of state. Package transport documents the fields.
type Change changeFields

type changeFields = struct {
	Kind          ChangeKind
	ID            uint64
	Provider      string
	Fallback      string
	Local, Remote net.Addr
	Cause         error
}

// maxReports bounds what slow user code can pile up in one queue; the oldest go first.
const maxReports = 1024

// A reporter runs the user's logger and callback in order, on a goroutine that exists only while there is something to
// report. So slow user code holds nothing up.
type reporter struct {
	mu      sync.Mutex
	waiting []func()
	running bool
}

func (r *reporter) add(report func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.waiting) == maxReports {
		r.waiting = r.waiting[1:]
	}
	r.waiting = append(r.waiting, report)
	if !r.running {
		r.running = true
		go r.run()
	}
}

func (r *reporter) run() {
	for {
		r.mu.Lock()
		if len(r.waiting) == 0 {
			r.waiting, r.running = nil, false
			r.mu.Unlock()
			return
		}
		report := r.waiting[0]
		r.waiting = r.waiting[1:]
		r.mu.Unlock()
		report()
	}
}

func (srv *Server) log(level slog.Level, msg string, attrs ...slog.Attr) {
	if logger := srv.cfg.Logger; logger != nil {
		srv.reporter.add(func() { logger.LogAttrs(context.Background(), level, msg, attrs...) })
	}
}

func (s *Session) announceLocked(kind ChangeKind, cause error) {
	logger, callback := s.cfg.Logger, s.cfg.OnChange
	if logger == nil && callback == nil {
		return
	}
	local, remote := s.Addrs()
	c := Change{
		Kind: kind, ID: s.serial, Provider: s.machine.stats.Provider, Fallback: s.machine.stats.Fallback,
		Local: local, Remote: remote, Cause: cause,
	}
	s.reporter.add(func() {
		if logger != nil {
			c.log(logger)
		}
		if callback != nil {
			callback(c)
		}
	})
}

func (c Change) log(logger *slog.Logger) {
	level := slog.LevelInfo
	attrs := []slog.Attr{
		slog.Uint64("id", c.ID), slog.String("provider", c.Provider),
		slog.Any("local", c.Local), slog.Any("remote", c.Remote),
	}
	switch {
	case c.Cause != nil:
		level, attrs = slog.LevelWarn, append(attrs, slog.String("cause", c.Cause.Error()))
	case c.Kind == Closed:
		level = slog.LevelDebug
	case c.Fallback != "":
		attrs = append(attrs, slog.String("fallback", c.Fallback))
	case c.Kind == Connected:
		level = slog.LevelDebug
	}
	logger.LogAttrs(context.Background(), level, "xprt: "+string(c.Kind), attrs...)
}
