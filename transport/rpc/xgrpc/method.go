package xgrpc

import (
	"hash/fnv"
	"strings"
	"sync"

	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"

	"github.com/goxprt/xprt/transport/rpc"
)

// The programs of all methods, "/grc" and "/grs", in the range for local use. A unary method is in both, since
// gRPC lets a caller open it as a stream.
const (
	callProgram   = 0x2f677263
	streamProgram = 0x2f677273
)

// A method is what a caller derives from a name such as "/package.Service/Method".
type method struct {
	hash       uint64
	idempotent bool
}

// declared holds the methods that have been called, if they are in a linked .proto. Others have no bound.
var declared sync.Map

func methodNamed(name string) method {
	if m, ok := declared.Load(name); ok {
		return m.(method)
	}
	m := method{hash: hashOf(name)}
	full := strings.ReplaceAll(strings.TrimPrefix(name, "/"), "/", ".")
	found, _ := protoregistry.GlobalFiles.FindDescriptorByName(protoreflect.FullName(full))
	if desc, ok := found.(protoreflect.MethodDescriptor); ok {
		options, _ := desc.Options().(*descriptorpb.MethodOptions)
		m.idempotent = options.GetIdempotencyLevel() != descriptorpb.MethodOptions_IDEMPOTENCY_UNKNOWN
		declared.Store(name, m)
	}
	return m
}

func hashOf(name string) uint64 {
	h := fnv.New64a()
	_, _ = h.Write([]byte(name)) // never fails
	return h.Sum64()
}

// procOf never returns procedure 0, which a server answers without a handler.
func procOf(program uint32, hash uint64) rpc.Proc {
	return rpc.Proc{Program: program, Version: uint32(hash >> 32), Procedure: uint32(hash) | 1<<31}
}
