package rpc

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/goxprt/xprt/transport"
)

// A rejection is a failure to connect that another attempt would meet too, until somebody changes a side.
type rejection struct{ error }

func (r rejection) Unwrap() error { return r.error }

func isRejection(err error) bool {
	_, is := errors.AsType[rejection](err)
	return is || errors.Is(err, transport.ErrVersion)
}

// nameCertificate describes the peer's certificate in the error of a handshake, if this side has rejected that.
func nameCertificate(err error) error {
	bad, ok := errors.AsType[*tls.CertificateVerificationError](err)
	if !ok || len(bad.UnverifiedCertificates) == 0 {
		return err
	}
	return rejection{fmt.Errorf("%w (the peer's certificate is %s)", err, describe(bad.UnverifiedCertificates[0]))}
}

// nameOwnCertificate describes the client's certificate in the error of a handshake that the server has ended. shown is
// nil if the server has asked for none.
func nameOwnCertificate(err error, shown *tls.Certificate) error {
	if op, ok := errors.AsType[*net.OpError](err); !ok || op.Op != "remote error" { // crypto/tls has no type for an alert
		return err
	}
	switch {
	case shown == nil:
	case len(shown.Certificate) == 0:
		err = fmt.Errorf("%w (this client has no certificate from an authority that the server takes; check Config.TLS)", err)
	default:
		if leaf, bad := x509.ParseCertificate(shown.Certificate[0]); bad == nil {
			err = fmt.Errorf("%w (this client's certificate is %s)", err, describe(leaf))
		}
	}
	return rejection{err}
}

func describe(c *x509.Certificate) string {
	name := c.Subject.String()
	switch {
	case name != "":
	case len(c.URIs) > 0:
		name = c.URIs[0].String()
	case len(c.DNSNames) > 0:
		name = c.DNSNames[0]
	}
	return fmt.Sprintf("%.200q, from %.200q, valid until %s", name, c.Issuer, c.NotAfter.Format(time.RFC3339))
}

// recordCertificate has a client's cfg choose its certificate as before, and store that in shown.
func recordCertificate(cfg *tls.Config, shown **tls.Certificate) {
	choose := cfg.GetClientCertificate
	cfg.GetClientCertificate = func(req *tls.CertificateRequestInfo) (_ *tls.Certificate, err error) {
		if choose != nil {
			*shown, err = choose(req)
		} else if i := slices.IndexFunc(cfg.Certificates, func(c tls.Certificate) bool { return req.SupportsCertificate(&c) == nil }); i >= 0 {
			*shown = &cfg.Certificates[i]
		} else {
			*shown = new(tls.Certificate)
		}
		return *shown, err
	}
}

// expiry returns when the peer's certificate can no longer be verified, or zero if it has shown none.
func expiry(state *tls.ConnectionState) (last time.Time) {
	if state == nil || len(state.PeerCertificates) == 0 {
		return last
	}
	if len(state.VerifiedChains) == 0 { // the user's own code has judged it
		return state.PeerCertificates[0].NotAfter
	}
	for _, chain := range state.VerifiedChains {
		first := slices.MinFunc(chain, func(a, b *x509.Certificate) int { return a.NotAfter.Compare(b.NotAfter) })
		if first.NotAfter.After(last) {
			last = first.NotAfter
		}
	}
	return last
}
