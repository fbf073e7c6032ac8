package xgrpc

import (
	"context"
	"crypto/tls"
	"net/url"
	"sync"

	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/stats"

	"github.com/goxprt/xprt/transport/rpc"
)

// A connection is an [rpc.Peer] as gRPC sees it: it lasts from the first call until the peer has gone for good.
type connection struct {
	begin sync.Once
	auth  credentials.AuthInfo // nil without TLS
	tags  context.Context      // what the stats handlers have attached; nil if there are none
}

// connections maps each *rpc.Peer to its *connection.
type connections struct{ sync.Map }

func (all *connections) of(p *rpc.Peer, o observers, client bool) *connection {
	entry, ok := all.Load(p)
	if !ok && p.Context().Err() != nil { // its end may have been reported
		return &connection{auth: authInfo(p.TLS())}
	}
	if !ok {
		entry, _ = all.LoadOrStore(p, new(connection))
	}
	c := entry.(*connection)
	c.begin.Do(func() {
		c.auth = authInfo(p.TLS())
		if o != nil {
			c.tags = context.Background()
		}
		for _, h := range o {
			c.tags = h.TagConn(c.tags, &stats.ConnTagInfo{RemoteAddr: p.Addr(), LocalAddr: p.LocalAddr()})
		}
		for _, h := range o {
			h.HandleConn(c.tags, &stats.ConnBegin{Client: client})
		}
		context.AfterFunc(p.Context(), func() {
			all.Delete(p)
			for _, h := range o {
				h.HandleConn(c.tags, &stats.ConnEnd{Client: client})
			}
		})
	})
	return c
}

// A taggedContext is a call's context that has its connection's values too.
type taggedContext struct {
	context.Context
	tags context.Context
}

func (c taggedContext) Value(key any) any {
	if v := c.Context.Value(key); v != nil {
		return v
	}
	return c.tags.Value(key)
}

var private = credentials.CommonAuthInfo{SecurityLevel: credentials.PrivacyAndIntegrity}

func authInfo(state *tls.ConnectionState) credentials.AuthInfo {
	if state == nil {
		return nil
	}
	return credentials.TLSInfo{State: *state, CommonAuthInfo: private, SPIFFEID: spiffeID(state)}
}

// spiffeID returns the peer's, or nil. By SPIFFE's rules it must be the certificate's only URI.
func spiffeID(state *tls.ConnectionState) *url.URL {
	const maxID, maxDomain = 2048, 255
	if len(state.PeerCertificates) == 0 || len(state.PeerCertificates[0].URIs) != 1 {
		return nil
	}
	id := state.PeerCertificates[0].URIs[0]
	switch {
	case id.Scheme != "spiffe", id.User.Username() != "", id.Host == "", id.Path == "":
		return nil
	case len(id.Host) > maxDomain, len(id.String()) > maxID:
		return nil
	}
	return id
}
