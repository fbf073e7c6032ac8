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
	DrainFailed ChangeKind = "drain failed"
	Closed      ChangeKind = "closed"
)

// A Change reports a change of state. Package transport documents the fields.
type Change struct {
	Kind          ChangeKind
	ID            uint64
	Provider      string
	Fallback      string
	Local, Remote net.Addr
	Cause         error
}

// maxChanges bounds what a slow callback can pile up for one session; the oldest go first.
const maxChanges = 1024

// changeQueue takes changes from handlers to a goroutine that may run user code. The goroutine
// exists only while there is something to report.
type changeQueue struct {
	mu      sync.Mutex
	waiting []Change
	running bool
}

func (s *Session) announceLocked(kind ChangeKind, cause error) {
	if s.cfg.Logger == nil && s.cfg.OnChange == nil {
		return
	}
	q := &s.changes
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.waiting) == maxChanges {
		q.waiting = q.waiting[1:]
	}
	q.waiting = append(q.waiting, Change{
		Kind: kind, ID: s.serial, Provider: s.stats.Provider, Fallback: s.stats.Fallback,
		Local: s.local, Remote: s.remote, Cause: cause,
	})
	if !q.running {
		q.running = true
		go q.report(s.cfg)
	}
}

func (q *changeQueue) report(cfg *Config) {
	for {
		q.mu.Lock()
		if len(q.waiting) == 0 {
			q.waiting, q.running = nil, false
			q.mu.Unlock()
			return
		}
		c := q.waiting[0]
		q.waiting = q.waiting[1:]
		q.mu.Unlock()
		if cfg.Logger != nil {
			c.log(cfg.Logger)
		}
		if cfg.OnChange != nil {
			cfg.OnChange(c)
		}
	}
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
