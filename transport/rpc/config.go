package rpc

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/oncrdma"
	"github.com/goxprt/xprt/internal/resume"
	"github.com/goxprt/xprt/transport"
)

// Config holds the settings of a client or a server. A nil *Config and a zero field mean the
// default, which suits most uses. The two ends need not agree. Set fields by name: more may be added.
type Config struct {
	// Transport has the settings of links: provider, path, polling, time-outs, admission and
	// logging. Its MaxMessage does not apply.
	Transport *transport.Config
	// TLS, if not nil, encrypts all calls, whose data is then always copied. Both sides need it: a server that has it
	// refuses clients without. ServerName defaults to the dialed host.
	//
	// It starts with the connection's first byte. That is not RFC 9289, so Linux's xprtsec=tls cannot connect.
	TLS *tls.Config
	// Credits is how many calls one client may have in flight on each level of nesting (see [Handler]): 1 to 2,048.
	// Further calls wait their turn, and the smaller side's value applies. The default is 512; with an RPC-over-RDMA
	// peer that is not xprt it is 64, or 16 where ulimit -l is under 256 MiB.
	Credits int
	// MaxStreams is how many streams a server lets one client have open: 10,000 by default.
	MaxStreams int
	// Links is how many connections a client spreads its calls over: 1 to 16, and 1 by default. They go on
	// different paths as far as the address and the transport's Alternates give any, and share the Credits.
	// With [NewClient], or a server that is not xprt, one is used. A server ignores it.
	Links int
	// Inline is the largest message that travels without chunks to and from a peer that is not xprt, headers included: a
	// multiple of 1 KiB up to 256 KiB, and 4 KiB by default. The smaller side's value applies, within the transport's BufferSize.
	Inline int
	// MaxPayload limits a call's arguments, and again its results and each message of its stream: up to 1 GiB, and
	// 64 MiB by default. The length word and the padding of bulk data do not count.
	MaxPayload int

	// MaxMemory bounds the arguments, results and stream messages that a server holds for all its clients, or a client
	// for its callbacks. What has no room stays with its sender, and a [Reply]'s methods wait. A call's goroutine and
	// the first 1 KiB of its results are bounded by Credits instead. The default is 1 GiB, or four times MaxPayload
	// if that is more.
	MaxMemory int64

	// TrustedPeers lets an xprt peer reach this side's memory even where the device cannot keep a key to one peer,
	// as on adapters without memory windows. Any peer on that device could then read or change another's data. Without
	// it, large payloads and accesses to exports are copied there. Both sides need it.
	TrustedPeers bool

	// Callbacks is what a client serves to its server, which calls it through [Peer.Call]. The client takes
	// a copy, and ignores its Admit and OnLeave.
	Callbacks *Mux
	// Auth is the credential of a client's calls. The default is AUTH_NONE.
	Auth *AuthSys
	// ResendTimeout is how long an RPC-over-RDMA server that is not xprt may leave a call unanswered: 60 s by default, or
	// for ever if it is negative. The client then reconnects, and resends the calls that are Idempotent.
	ResendTimeout time.Duration
}

const (
	defaultCredits = 512
	maxCredits     = 2048
	maxStreams     = 1000000
	maxPayload     = 1 << 30
)

// settings is a checked Config with its defaults filled in.
type settings struct {
	Config
	links       *resume.Config
	foreign     oncrdma.Options
	peerTimeout time.Duration // that of links, or 0 if keepalives are off and so no peer is to be dropped
}

func (c *Config) resolve() (*settings, error) {
	s := new(settings)
	if c != nil {
		s.Config = *c
	}
	switch {
	case s.Credits < 0 || s.Credits > maxCredits:
		return nil, invalid("Credits", s.Credits, "1 to 2048")
	case s.MaxStreams < 0 || s.MaxStreams > maxStreams:
		return nil, invalid("MaxStreams", s.MaxStreams, "1 to 1000000")
	case s.Links < 0 || s.Links > codec.MaxLinks:
		return nil, invalid("Links", s.Links, "1 to 16")
	case s.Inline < 0 || s.Inline > codec.MaxInline || s.Inline%codec.MinInline != 0:
		return nil, invalid("Inline", s.Inline, "a multiple of 1024 up to 262144")
	case s.MaxPayload < 0 || s.MaxPayload > maxPayload:
		return nil, invalid("MaxPayload", s.MaxPayload, "1 byte to 1 GiB")
	case s.MaxMemory < 0:
		return nil, invalid("MaxMemory", s.MaxMemory, "a number of bytes")
	}
	var err error
	if s.Auth != nil {
		if err = s.Auth.check(); err != nil {
			return nil, fmt.Errorf("invalid Config.Auth: %w", err)
		}
		s.Auth = s.Auth.clone()
	}
	if s.links, err = resume.Resolve((*resume.Options[transport.Change])(s.Transport)); err != nil {
		return nil, err
	}
	s.TLS = s.TLS.Clone() // it is used again at each dial, by when its owner may have changed it
	s.links.Plain = false
	if s.links.KeepAlive >= 0 {
		s.peerTimeout = s.links.PeerTimeout
	}
	s.foreign = oncrdma.Options{
		Links: s.links, Credits: s.Credits, Inline: cmp.Or(s.Inline, 4<<10), ResendTimeout: cmp.Or(s.ResendTimeout, time.Minute),
	}
	s.Credits = cmp.Or(s.Credits, defaultCredits)
	s.MaxStreams = cmp.Or(s.MaxStreams, 10000)
	s.MaxPayload = cmp.Or(s.MaxPayload, 64<<20)
	s.MaxMemory = cmp.Or(s.MaxMemory, 4*max(256<<20, int64(s.MaxPayload)))
	return s, nil
}

func (c *Config) resolveForServer(mux *Mux) (*settings, error) {
	s, err := c.resolve()
	switch {
	case err != nil:
		return nil, err
	case mux == nil:
		return nil, errors.New("the Mux is nil; pass one that has the handlers")
	case s.TLS != nil && len(s.TLS.Certificates) == 0 && s.TLS.GetCertificate == nil && s.TLS.GetConfigForClient == nil:
		return nil, errors.New("invalid Config.TLS: a server needs Certificates, GetCertificate or GetConfigForClient")
	}
	return s, nil
}

func invalid[T int | int64](field string, v T, use string) error {
	return fmt.Errorf("invalid Config.%s %d: use %s, or 0 for the default", field, v, use)
}
