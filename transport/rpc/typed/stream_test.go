package typed_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math"
	"net"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/transport/rpc"
	"github.com/goxprt/xprt/transport/rpc/typed"
)

func streamProc[A, In, Out any](codec typed.Codec) typed.StreamProc[A, In, Out] {
	return typed.StreamProc[A, In, Out]{Program: 0x20000002, Version: 1, Procedure: 1, Name: "Relay", Codec: codec}
}

func connectOnConn(t *testing.T, mux *rpc.Mux) *rpc.Client {
	ln, err := transport.Listen("mem://"+t.Name(), nil)
	require.NoError(t, err)
	server, err := rpc.NewServer(ln, mux, nil)
	require.NoError(t, err)
	conn, err := transport.Dial(t.Context(), server.URL(), nil)
	require.NoError(t, err)
	client, err := rpc.NewClient(conn, nil)
	require.NoError(t, err)
	t.Cleanup(func() {
		require.NoError(t, client.Close())
		require.NoError(t, server.Shutdown(context.Background()), "it waits for the handlers")
	})
	return client
}

// relay sends each message back.
func relay[A, M any](_ context.Context, _ A, s *typed.Stream[M, M]) error {
	for {
		m, err := s.Recv()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if err := s.Send(m); err != nil {
			return err
		}
	}
}

func TestStreamCarriesValuesBothWays(t *testing.T) {
	for name, codec := range map[string]typed.Codec{"XDR": nil, "JSON": JSON{}} {
		t.Run(name, func(t *testing.T) {
			var mux rpc.Mux
			p := streamProc[string, record, record](codec)
			p.Handle(&mux, func(ctx context.Context, args string, s *typed.Stream[record, record]) error {
				return errors.Join(relay(ctx, args, s), &rpc.Error{Code: 3, Message: typed.Request(ctx).Name + args})
			})
			s, err := p.Open(t.Context(), connectOnConn(t, &mux), " ends")
			require.NoError(t, err)
			var sent, got []record
			for i, size := range []int{1, 200001, 200001, 5} {
				r := record{Name: "é", Blob: bytes.Repeat([]byte{byte(i)}, size), Sizes: []uint64{1 << 60}, Labels: map[string]bool{"a": true}}
				require.NoError(t, s.Send(r))
				back, err := s.Recv()
				require.NoError(t, err)
				sent, got = append(sent, r), append(got, back)
			}
			require.Equal(t, sent, got, "later messages leave earlier ones alone")
			require.NoError(t, s.CloseSend())
			_, err = s.Recv()
			var own *rpc.Error
			require.ErrorAs(t, err, &own)
			require.Equal(t, rpc.Error{Code: 3, Message: "Relay ends"}, *own)
		})
	}
}

func TestStreamGoesOnAfterAValueThatCannotBeEncoded(t *testing.T) {
	var mux rpc.Mux
	p := streamProc[struct{}, float64, float64](JSON{})
	p.Handle(&mux, relay)
	s, err := p.Open(t.Context(), connectOnConn(t, &mux), struct{}{})
	require.NoError(t, err)
	require.ErrorContains(t, s.Send(math.NaN()), "encode")
	require.NoError(t, s.Send(2))
	got, err := s.Recv()
	require.NoError(t, err)
	require.EqualValues(t, 2, got)
	require.NoError(t, s.Close())
	require.ErrorIs(t, s.Send(3), net.ErrClosed)
}

// silent encodes any value as nothing. Its decoder then fails as those of encoding/gob and encoding/json do.
type silent struct{}

func (silent) Marshal(any) ([]byte, error) { return nil, nil }
func (silent) Unmarshal([]byte, any) error { return io.EOF }

func TestMessageThatEndsTooSoonIsNotTheEndOfItsStream(t *testing.T) {
	var mux rpc.Mux
	p := streamProc[uint32, uint32, uint32](silent{})
	mux.HandleStream(p.Proc(), func(_ context.Context, _ *rpc.Request, s *rpc.Stream) error { return s.Send(nil) })
	s, err := p.Open(t.Context(), connectOnConn(t, &mux), 1)
	require.NoError(t, err)
	_, err = s.Recv()
	require.ErrorIs(t, err, rpc.ErrGarbageArgs)
	require.NotErrorIs(t, err, io.EOF)
}

func TestStreamRefusesOtherTypes(t *testing.T) {
	var mux rpc.Mux
	streamProc[uint32, uint32, uint32](nil).Handle(&mux, relay)
	c, ctx := connectOnConn(t, &mux), t.Context()

	otherArgs, err := streamProc[uint64, uint32, uint32](nil).Open(ctx, c, 1)
	require.NoError(t, err)
	_, err = otherArgs.Recv()
	require.ErrorIs(t, err, rpc.ErrGarbageArgs)

	otherIn, err := streamProc[uint32, uint64, uint32](nil).Open(ctx, c, 1)
	require.NoError(t, err)
	require.NoError(t, otherIn.Send(1))
	_, err = otherIn.Recv()
	require.ErrorIs(t, err, rpc.ErrGarbageArgs)

	otherOut, err := streamProc[uint32, uint32, uint64](nil).Open(ctx, c, 1)
	require.NoError(t, err)
	require.NoError(t, otherOut.Send(1))
	_, err = otherOut.Recv()
	require.ErrorIs(t, err, rpc.ErrGarbageArgs)

	_, err = streamProc[uint32, chan int, uint32](nil).Open(ctx, c, 1)
	require.ErrorIs(t, err, rpc.ErrNotSent)
}
