package main

import (
	"context"
	"errors"
	"io"
	"maps"
	"slices"
	"sync"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "github.com/goxprt/xprt/examples/grpc/storepb"
)

// A store is one of three replicas. Each Put and Get involves two of them, a majority, so every Get
// reaches at least one replica that has the latest Put.
type store struct {
	pb.UnimplementedStoreServer
	pb.UnimplementedReplicaServer
	others pb.ReplicaClient // each call goes to one of the other replicas

	mu      sync.Mutex
	entries map[string]*pb.Entry // an Entry is replaced, never changed
}

func newStore(others pb.ReplicaClient) *store {
	return &store{others: others, entries: make(map[string]*pb.Entry)}
}

func (s *store) Put(ctx context.Context, e *pb.Entry) (*pb.Empty, error) {
	if e.GetVersion() == 0 {
		return nil, status.Error(codes.InvalidArgument, "versions start at 1")
	}
	_, err := s.agree(ctx, e)
	return &pb.Empty{}, err
}

func (s *store) Get(ctx context.Context, k *pb.Key) (*pb.Entry, error) {
	e, err := s.agree(ctx, &pb.Entry{Key: k.GetKey()})
	if err == nil && e.GetVersion() == 0 {
		return nil, status.Errorf(codes.NotFound, "there is no key %q", k.GetKey())
	}
	return e, err
}

// agree returns the latest of e, this replica's entry and another replica's, once both replicas have
// it.
func (s *store) agree(ctx context.Context, e *pb.Entry) (*pb.Entry, error) {
	theirs, err := s.others.Merge(ctx, s.keepLater(e))
	if err != nil {
		return nil, err
	}
	s.keepLater(theirs)
	return theirs, nil
}

func (s *store) Merge(_ context.Context, e *pb.Entry) (*pb.Entry, error) { return s.keepLater(e), nil }

// keepLater stores e unless this replica has a later version, and returns the later of the two.
func (s *store) keepLater(e *pb.Entry) *pb.Entry {
	s.mu.Lock()
	defer s.mu.Unlock()
	if own := s.entries[e.GetKey()]; own.GetVersion() > e.GetVersion() {
		return own
	}
	if e.GetVersion() > 0 {
		s.entries[e.GetKey()] = e
	}
	return e
}

func (s *store) Dump(_ *pb.Empty, stream pb.Replica_DumpServer) error {
	s.mu.Lock()
	entries := slices.Collect(maps.Values(s.entries))
	s.mu.Unlock()
	for _, e := range entries {
		if err := stream.Send(e); err != nil {
			return err
		}
	}
	return nil
}

// copyFrom merges all of another replica's entries into this one's.
func (s *store) copyFrom(ctx context.Context, other pb.ReplicaClient) error {
	stream, err := other.Dump(ctx, &pb.Empty{})
	if err != nil {
		return err
	}
	for {
		e, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		s.keepLater(e)
	}
}
