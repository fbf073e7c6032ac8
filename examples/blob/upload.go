package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"hash"
	"os"
	"path"
	"sync"

	"github.com/goxprt/xprt/transport/rpc"
)

// uploadPrefix starts the names of unfinished uploads.
const uploadPrefix = ".upload-"

var errNoUpload = errors.New("no upload has begun; put the file again")

// An upload is the file that a client is putting. Each client has one, kept as its Peer.Value.
type upload struct {
	root *os.Root

	mu   sync.Mutex
	name string
	file *os.File // nil between uploads
	hash hash.Hash
}

func uploadOf(p *rpc.Peer) *upload { return p.Value().(*upload) }

// handleUploads adds the procedures of an upload to mux, and ties each upload's life to its client's.
func (s *server) handleUploads(mux *rpc.Mux) {
	mux.Admit(func(p *rpc.Peer) error {
		p.SetValue(&upload{root: s.root, hash: sha256.New()})
		return nil
	})
	mux.OnLeave(func(p *rpc.Peer) { uploadOf(p).discard() })
	handle := func(proc rpc.Proc, step func(*upload, *rpc.Request) error) {
		mux.Handle(proc, func(_ context.Context, req *rpc.Request, _ *rpc.Reply) error {
			u := uploadOf(req.Peer)
			u.mu.Lock()
			defer u.mu.Unlock()
			return step(u, req)
		})
	}
	handle(procBegin, (*upload).begin)
	handle(procAppend, (*upload).append)
	handle(procCommit, (*upload).commit)
	mux.Place(procAppend, s.place)
}

// place runs before the data of a procAppend arrives, and chooses where it goes: into the cache, where
// it stays for the next get.
func (s *server) place(ctx context.Context, _ *rpc.Request, size int) (rpc.Placement, error) {
	if size > blockSize {
		return rpc.Placement{}, fmt.Errorf("a block of %d bytes is over the limit of %d", size, blockSize)
	}
	b, err := s.cache.evict(ctx)
	if err != nil {
		return rpc.Placement{}, err
	}
	return rpc.Placement{Into: b.data[:size], Done: func(err error) {
		if err == nil {
			s.cache.insert(b, size)
		}
		s.cache.release(b)
	}}, nil
}

func (u *upload) begin(*rpc.Request) (err error) {
	u.discard()
	u.hash.Reset()
	u.name = uploadPrefix + rand.Text()
	u.file, err = u.root.Create(u.name)
	return err
}

// append needs no offset to detect repeats, because a call runs at most once even if links fail.
func (u *upload) append(req *rpc.Request) error {
	if u.file == nil {
		return errNoUpload
	}
	u.hash.Write(req.Data)
	_, err := u.file.Write(req.Data)
	if err != nil {
		u.discard()
	}
	return err
}

func (u *upload) commit(req *rpc.Request) error {
	if u.file == nil {
		return errNoUpload
	}
	defer u.discard()
	name, ok := bytes.CutPrefix(req.Args, u.hash.Sum(nil))
	if !ok {
		return errors.New("the upload does not have the client's sum")
	}
	if err := errors.Join(u.file.Sync(), u.file.Close(), u.root.MkdirAll(path.Dir(string(name)), 0o777)); err != nil {
		return err
	}
	return u.root.Rename(u.name, string(name))
}

// discard removes what is left of the upload.
func (u *upload) discard() {
	if u.file != nil {
		// After a commit both of these fail, harmlessly.
		_ = u.file.Close()
		_ = u.root.Remove(u.name)
		u.file = nil
	}
}
