package sim

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"time"
)

// tlsConfig returns one for both sides, or nil if the plan has no TLS.
func (r *run) tlsConfig() *tls.Config {
	if !r.plan.TLS {
		return nil
	}
	public, private, err := ed25519.GenerateKey(nil)
	r.must(err, "make a key")
	template := &x509.Certificate{DNSNames: []string{"sim"}, NotAfter: time.Now().AddDate(1, 0, 0)}
	der, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	r.must(err, "make a certificate")
	certificate, err := x509.ParseCertificate(der)
	r.must(err, "parse a certificate")
	roots := x509.NewCertPool()
	roots.AddCert(certificate)
	return &tls.Config{
		Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: private}},
		RootCAs:      roots, ServerName: "sim", CurvePreferences: []tls.CurveID{tls.X25519},
	}
}
