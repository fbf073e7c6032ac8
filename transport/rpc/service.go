package rpc

import (
	"context"
	"log/slog"
	"maps"
	"net"
	"runtime/debug"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/internal/bulk"
	"github.com/goxprt/xprt/internal/quota"
	"github.com/goxprt/xprt/internal/wire"
)

// A service is what runs the calls of a server's clients, or a client's callbacks.
type service struct {
	cfg     *settings
	handler Handler // nil if there is no Mux
	placers map[Proc]Placer
	hooks   hooks
	quota   *quota.Quota
	panics  atomic.Uint64
}

// newService takes a copy of mux, which may be nil.
func newService(cfg *settings, mux *Mux) *service {
	s := &service{cfg: cfg, quota: quota.New(cfg.MaxMemory)}
	if mux != nil {
		s.handler, s.placers = mux.handler(), maps.Clone(mux.placers)
	}
	return s
}

// wireConfig returns the settings of the association with p.
func (s *service) wireConfig(p *Peer, counters *wire.Counters) wire.Config {
	cfg := wire.Config{
		Credits: s.cfg.Credits, MaxPayload: s.cfg.MaxPayload, MaxStreams: s.cfg.MaxStreams,
		Quota: s.quota, PeerTimeout: s.cfg.peerTimeout, ResumeWindow: s.cfg.links.ResumeWindow, Counters: counters,
	}
	if s.handler != nil {
		cfg.Serve = p.serve
	}
	return cfg
}

// bulkConfig returns the settings of the one-sided transfers with p.
func (s *service) bulkConfig(p *Peer) bulk.Config {
	cfg := bulk.Config{Trusted: s.cfg.TrustedPeers, PeerTimeout: s.cfg.peerTimeout}
	if p.exports != nil {
		cfg.Find = p.exports.find
	}
	return cfg
}

func (s *service) warn(msg string, addr net.Addr, cause error) {
	if logger := s.cfg.links.Logger; logger != nil {
		logger.LogAttrs(context.Background(), slog.LevelWarn, msg, slog.Any("remote", addr), slog.String("cause", cause.Error()))
	}
}

// notePanic counts and logs a panic of the user's code. Call it from the deferred function.
func (s *service) notePanic(what string, cause any, attrs ...slog.Attr) {
	s.panics.Inc()
	if logger := s.cfg.links.Logger; logger != nil {
		attrs = append(attrs, slog.Any("panic", cause), slog.String("stack", string(debug.Stack())))
		logger.LogAttrs(context.Background(), slog.LevelError, "xprt: "+what+" panicked", attrs...)
	}
}
