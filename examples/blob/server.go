package main

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"
	"time"

	"github.com/goxprt/xprt/transport/rpc"
)

const shutdownTimeout = 5 * time.Second

// A server serves the files below root, through a cache.
type server struct {
	*rpc.Server
	root  *os.Root
	cache *cache
}

func listen(addr, dir string, blocks int) (_ *server, err error) {
	s := new(server)
	if s.root, err = os.OpenRoot(dir); err != nil {
		return nil, err
	}
	if s.cache, err = newCache(blocks); err != nil {
		return nil, errors.Join(err, s.root.Close())
	}
	var mux rpc.Mux
	mux.Use(releaseArgs)
	mux.Handle(procList, s.list)
	mux.Handle(procSums, s.sums)
	mux.Handle(procOpen, s.open)
	mux.Handle(procFetch, s.fetch)
	s.handleUploads(&mux)
	if s.Server, err = rpc.Listen(addr, &mux, nil); err != nil {
		return nil, errors.Join(err, s.cache.buffer.Close(), s.root.Close())
	}
	return s, nil
}

// releaseArgs is middleware that lets the memory of each call be reused once its handler has returned.
// That is safe because no handler here keeps any part of Args.
func releaseArgs(next rpc.Handler) rpc.Handler {
	return func(ctx context.Context, req *rpc.Request, reply *rpc.Reply) error {
		req.Release()
		return next(ctx, req, reply)
	}
}

func (s *server) close() error {
	grace, cancel := context.WithTimeout(context.Background(), shutdownTimeout)
	defer cancel()
	if err := s.Shutdown(grace); err != nil {
		return fmt.Errorf("a client had not finished: %w", err) // its handlers may still be using the cache and the root
	}
	return errors.Join(s.cache.buffer.Close(), s.root.Close())
}

func (s *server) list(_ context.Context, req *rpc.Request, reply *rpc.Reply) error {
	return fs.WalkDir(s.root.FS(), string(req.Args), func(name string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() && !strings.HasPrefix(name, uploadPrefix) {
			_, err = io.WriteString(reply, name+"\x00")
		}
		return err
	})
}

func (s *server) sums(_ context.Context, req *rpc.Request, reply *rpc.Reply) error {
	file, err := s.root.Open(string(req.Args))
	if err != nil {
		return err
	}
	defer file.Close()
	return eachBlock(file, make([]byte, blockSize), func(data []byte) error {
		blockSum := sha256.Sum256(data)
		_, err := reply.Write(blockSum[:])
		return err
	})
}

// eachBlock reads r to its end, and calls use each time that buf is full and for what is left.
func eachBlock(r io.Reader, buf []byte, use func(data []byte) error) error {
	for {
		n, err := io.ReadFull(r, buf)
		switch {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil && !errors.Is(err, io.ErrUnexpectedEOF):
			return err
		}
		if err := use(buf[:n]); err != nil {
			return err
		}
	}
}

// open exports a block to the client, which can then read it without further calls.
func (s *server) open(ctx context.Context, req *rpc.Request, reply *rpc.Reply) error {
	b, err := s.load(ctx, req.Args)
	if err != nil {
		return err
	}
	defer s.cache.release(b)
	handle, err := s.cache.export(b, req.Peer)
	if err == nil {
		_, err = reply.Write(append(binary.BigEndian.AppendUint32(nil, uint32(len(b.data))), handle...))
	}
	return err
}

// fetch replies straight from the cache, without a copy. The block stays in use until the reply has
// left.
func (s *server) fetch(ctx context.Context, req *rpc.Request, reply *rpc.Reply) error {
	b, err := s.load(ctx, req.Args)
	if err != nil {
		return err
	}
	return reply.Lend(b.data, func() { s.cache.release(b) })
}

// load returns the block that args refer to, from the cache or else from its file. The caller must
// release it.
func (s *server) load(ctx context.Context, args []byte) (*block, error) {
	want, err := decodeBlockRef(args)
	if err != nil {
		return nil, err
	}
	if b := s.cache.lookup(want.sum); b != nil {
		return b, nil
	}
	file, err := s.root.Open(want.name)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	b, err := s.cache.evict(ctx)
	if err != nil {
		return nil, err
	}
	n, err := file.ReadAt(b.data[:blockSize], int64(want.index)*blockSize)
	if err == nil || errors.Is(err, io.EOF) {
		s.cache.insert(b, n)
		if b.sum == want.sum {
			return b, nil
		}
		err = fmt.Errorf("%q has changed; get it again", want.name)
	}
	s.cache.release(b)
	return nil, err
}
