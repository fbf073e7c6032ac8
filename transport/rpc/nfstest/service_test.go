//go:build linux

package nfstest

import (
	"context"
	"net"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/transport/rpc"
)

// A service is NFSv3 on one directory in memory: enough to mount it, list it, and make and read
// files and symbolic links. Every procedure may run twice, since the kernel resends.
type service struct {
	mu    sync.Mutex
	nodes []*node // the root first; a file handle is an index
}

type node struct {
	id, kind, changes uint32
	name              string
	data              []byte
}

func (s *service) add(name string, kind uint32) *node {
	n := s.find(name)
	if n == nil {
		n = &node{id: uint32(len(s.nodes)), kind: kind, name: name}
		s.nodes = append(s.nodes, n)
		s.nodes[0].changes++
	}
	return n
}

func (s *service) find(name string) *node {
	if i := slices.IndexFunc(s.nodes, func(n *node) bool { return n.name == name }); i >= 0 {
		return s.nodes[i]
	}
	return nil
}

func (e encoder) handle(n *node) encoder { return e.words(4, n.id) }

func (e encoder) attr(n *node) encoder {
	size := uint64(len(n.data))
	e = e.words(n.kind, 0o777, 1, 0, 0).hyper(size).hyper(size).words(0, 0).hyper(1).hyper(uint64(n.id) + 1)
	return e.words(1, 0, n.changes, 0, n.changes, 0)
}

// postOp appends attributes that could have been left out.
func (e encoder) postOp(n *node) encoder { return e.words(1).attr(n) }

// changed appends the attributes after a change, without those before it.
func (e encoder) changed(n *node) encoder { return e.words(0).postOp(n) }

func (n *node) resize(size int) {
	n.data = append(n.data[:min(size, len(n.data))], make([]byte, max(0, size-len(n.data)))...)
	n.changes++
}

// newSize reads attributes to set, and returns the size among them or -1.
func newSize(d *decoder) int {
	d.optional(4)
	d.optional(4)
	d.optional(4)
	size := -1
	if d.word() != 0 {
		size = int(d.hyper())
	}
	for range 2 {
		if d.word() == 2 { // a time of the client's
			d.hyper()
		}
	}
	return size
}

// A procedure gets the node of its first argument and the other arguments. It returns its results,
// and bulk data if that follows them.
type procedure func(n *node, d *decoder) (encoder, []byte)

func (s *service) mux() *rpc.Mux {
	s.nodes = []*node{{kind: typeDir, name: "."}}
	ok := func() encoder { return encoder{}.words(statusOK) }
	made := func(n, dir *node) encoder { return ok().words(1).handle(n).postOp(n).changed(dir) }
	mux := new(rpc.Mux)
	for number, proc := range map[uint32]procedure{
		nfsGetattr: func(n *node, _ *decoder) (encoder, []byte) { return ok().attr(n), nil },
		nfsSetattr: func(n *node, d *decoder) (encoder, []byte) {
			if size := newSize(d); size >= 0 {
				n.resize(size)
			}
			return ok().changed(n), nil
		},
		nfsLookup: func(dir *node, d *decoder) (encoder, []byte) {
			if n := s.find(string(d.opaque())); n != nil {
				return ok().handle(n).postOp(n).postOp(dir), nil
			}
			return encoder{}.words(statusNoEnt).postOp(dir), nil
		},
		nfsAccess:   func(n *node, d *decoder) (encoder, []byte) { return ok().postOp(n).words(d.word()), nil },
		nfsReadlink: func(n *node, _ *decoder) (encoder, []byte) { return ok().postOp(n), n.data },
		nfsRead: func(n *node, d *decoder) (encoder, []byte) {
			data, eof := n.data[min(int(d.hyper()), len(n.data)):], uint32(1)
			if count := int(d.word()); count < len(data) {
				data, eof = data[:count], 0
			}
			return ok().postOp(n).words(uint32(len(data)), eof), data
		},
		nfsWrite: func(n *node, d *decoder) (encoder, []byte) {
			offset := int(d.hyper())
			d.take(8)
			data := d.opaque()
			n.resize(max(len(n.data), offset+len(data)))
			copy(n.data[offset:], data)
			return ok().changed(n).words(uint32(len(data)), fileSync).hyper(1), nil
		},
		nfsCreate: func(dir *node, d *decoder) (encoder, []byte) {
			return made(s.add(string(d.opaque()), typeFile), dir), nil
		},
		nfsSymlink: func(dir *node, d *decoder) (encoder, []byte) {
			n := s.add(string(d.opaque()), typeLink)
			newSize(d)
			n.data = slices.Clone(d.opaque())
			return made(n, dir), nil
		},
		nfsReaddir:     func(dir *node, d *decoder) (encoder, []byte) { return s.list(dir, d, false), nil },
		nfsReaddirplus: func(dir *node, d *decoder) (encoder, []byte) { return s.list(dir, d, true), nil },
		nfsFsinfo: func(n *node, _ *decoder) (encoder, []byte) {
			const most = 1 << 20
			return ok().postOp(n).words(most, most, 4096, most, most, 4096, 64<<10).hyper(1<<40).words(1, 0, 0x1a), nil
		},
		nfsPathconf: func(n *node, _ *decoder) (encoder, []byte) { return ok().postOp(n).words(1, 255, 1, 1, 0, 1), nil },
	} {
		mux.Handle(nfsProc(number), func(_ context.Context, req *rpc.Request, reply *rpc.Reply) error {
			s.mu.Lock()
			defer s.mu.Unlock()
			d := decoder(req.Args)
			handle := decoder(d.opaque())
			results, data := proc(s.nodes[handle.word()], &d)
			if _, err := reply.Write(results); err != nil || number != nfsRead && number != nfsReadlink {
				return err
			}
			return reply.WriteData(data)
		})
	}
	return mux
}

func (s *service) list(dir *node, d *decoder, plus bool) encoder {
	cookie := max(1, d.hyper())
	if d.hyper(); plus {
		d.word()
	}
	most := int(d.word())
	e := encoder{}.words(statusOK).postOp(dir).hyper(0)
	for _, n := range s.nodes[cookie:] {
		entry := encoder{}.words(1).hyper(uint64(n.id) + 1).opaque([]byte(n.name)).hyper(uint64(n.id) + 1)
		if plus {
			entry = entry.postOp(n).words(1).handle(n)
		}
		if len(e)+len(entry)+8 > most {
			return e.words(0, 0)
		}
		e = append(e, entry...)
	}
	return e.words(0, 1)
}

// serveMount gives the root to whoever asks, until the test ends.
func serveMount(t *testing.T, port string) {
	var mux rpc.Mux
	mux.Handle(rpc.Proc{Program: mountProgram, Version: 3, Procedure: mountMnt}, func(_ context.Context, _ *rpc.Request, reply *rpc.Reply) error {
		_, err := reply.Write(encoder{}.words(statusOK).handle(new(node)).words(1, codec.AuthSys))
		return err
	})
	serveTCP(t, port, &mux)
}

func serveTCP(t *testing.T, port string, mux *rpc.Mux) *rpc.Server {
	ln, err := net.Listen("tcp", net.JoinHostPort(*guestIP, port))
	require.NoError(t, err)
	server, err := rpc.NewServer(ln, mux, nil)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, server.Close()) })
	return server
}
