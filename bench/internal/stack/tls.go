package stack

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"time"
)

// ServerName is the name in an [Identity].
const ServerName = "bench.invalid"

// An Identity is a self-signed certificate and its key, for one run. It travels to the Host in the clear.
type Identity struct {
	Certificate []byte
	Key         ed25519.PrivateKey
}

// NewIdentity makes an Identity.
func NewIdentity() (*Identity, error) {
	public, key, err := ed25519.GenerateKey(nil)
	if err != nil {
		return nil, err
	}
	const day = 24 * time.Hour
	template := &x509.Certificate{DNSNames: []string{ServerName}, NotBefore: time.Now().Add(-day), NotAfter: time.Now().Add(30 * day)}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, public, key)
	return &Identity{certificate, key}, err
}

// Config returns settings that suit both a server and its clients, or nil for a nil Identity.
func (id *Identity) Config() (*tls.Config, error) {
	if id == nil {
		return nil, nil
	}
	leaf, err := x509.ParseCertificate(id.Certificate)
	if err != nil {
		return nil, err
	}
	roots := x509.NewCertPool()
	roots.AddCert(leaf)
	return &tls.Config{
		Certificates: []tls.Certificate{{Certificate: [][]byte{id.Certificate}, PrivateKey: id.Key}},
		RootCAs:      roots,
		ServerName:   ServerName,
		MinVersion:   tls.VersionTLS13,
	}, nil
}
