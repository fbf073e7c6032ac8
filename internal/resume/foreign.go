package resume

import (
	"context"
	"errors"

	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/verbs"
)

var (
	errNotPrivate = errors.New("the server is not xprt, and the link's device has no memory windows; dial again")
	errNowXprt    = errors.New("an xprt server has replaced another at the address; dial again")
)

// privateLinks returns the configuration of the links of one foreign peer.
func (c *Config) privateLinks(svc Service) link.Config {
	links := c.Links(svc)
	links.Shape, links.LowMemory, links.Private = svc.Foreign.Shape, svc.Foreign.LowMemory, true
	return links
}

// openForeign prepares the link of a foreign dialer.
func (srv *Server) openForeign(ctx context.Context, ep verbs.Endpoint, c *candidate) (*link.Link, error) {
	resources := srv.resources
	if !ep.Device().Attr().Windows {
		resources = link.NewResources(srv.cfg.privateLinks(srv.svc))
		defer resources.Release() // the domain goes with the link
	}
	l, err := resources.Open(ctx, ep, link.AcceptedForeign, c)
	if err == nil {
		_ = l.Deepen() // a failure takes the link down, like any later one
	}
	return l, err
}

// checkPeerKindLocked checks that a dialer's link can serve its listener, xprt or foreign. The first link picks the
// protocol.
func (s *Session) checkPeerKindLocked(c *candidate) error {
	switch foreign, private := c.peer.Foreign, c.link.Private(); {
	case foreign && !private && !c.link.Domain().Attr.Windows:
		return errNotPrivate
	case !foreign && private:
		return errNowXprt
	case foreign && s.reserved == nil:
		s.proto = s.svc.Foreign.Start(s)
	}
	return nil
}
