package rpc

import (
	"net"
	"slices"
	"sync"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/codec"
)

// A framePeer is an xprt peer that sends just the frames that its test says.
type framePeer struct{ tcpPeer }

// rawGreeting is what it states.
var rawGreeting = codec.Greeting{
	Version: codec.CallsVersion, Credits: 4, MaxPayload: 1 << 20, Streams: 4, Allowance: 1000, Flags: codec.GreetingServes,
}

var procGreeting = Proc{codec.ExtensionProgram, codec.ExtensionVersion, codec.ProcGreeting}

func (w tcpPeer) greet() {
	w.send(rawGreeting.Append(callBytes(1, procGreeting)))
	w.recv()
}

func (r *rig) frameClient() framePeer {
	w := r.tcpClient()
	w.greet()
	return framePeer{w}
}

// frameServer is on a net.Pipe, which holds the client's writer up until it reads.
func (r *rig) frameServer(cfg Config) (*Client, framePeer) {
	c, w := r.tcpServerSaying(cfg, rawGreeting.Append(replyBytes(0)[4:]))
	return c, framePeer{w}
}

// frame encodes f with the bytes that it carries.
func frame(f codec.CallFrame, carried ...byte) []byte {
	f.Length = uint32(len(carried))
	return append(f.Append(nil), carried...)
}

// callFrame encodes the start of a call to proc.
func callFrame(proc Proc, f codec.CallFrame, carried ...byte) []byte {
	f.Kind, f.Program, f.Version, f.Procedure = codec.KindCall, proc.Program, proc.Version, proc.Procedure
	return frame(f, carried...)
}

// pieces encodes p as frames of the call that f names.
func pieces(f codec.CallFrame, p []byte) (b []byte) {
	f.Kind = codec.KindPiece
	for piece := range slices.Chunk(p, codec.MaxPiece) {
		b = append(b, frame(f, piece...)...)
	}
	return b
}

func (w framePeer) put(frames ...[]byte) {
	w.t.Helper()
	_, err := w.Write(slices.Concat(frames...))
	require.NoError(w.t, err)
}

func (w framePeer) next() (f codec.CallFrame, carried []byte) {
	w.t.Helper()
	header := w.read(1)
	must(f.Parse(append(header, w.read(codec.CallKind(header[0]).HeaderSize()-1)...)))
	return f, w.read(int(f.Length))
}

// await drops frames until one of the kind has come.
func (w framePeer) await(kind codec.CallKind) codec.CallFrame {
	w.t.Helper()
	for {
		if f, _ := w.next(); f.Kind == kind {
			return f
		}
	}
}

// A pipeListener accepts ends of net.Pipes, on which each write reaches its reader apart from the next.
type pipeListener struct {
	conns chan net.Conn
	close func()
}

// listenOnPipes returns a server, and a way to connect to it.
func (r *rig) listenOnPipes(cfg Config) (*Server, func() tcpPeer) {
	ln := pipeListener{conns: make(chan net.Conn)}
	ln.close = sync.OnceFunc(func() { close(ln.conns) })
	s, err := NewServer(ln, &r.mux, &cfg)
	require.NoError(r.t, err)
	r.t.Cleanup(func() { _ = s.Close() })
	r.servers = append(r.servers, s)
	return s, func() tcpPeer {
		near, far := net.Pipe()
		ln.conns <- far
		require.NoError(r.t, near.SetDeadline(time.Now().Add(waitLimit)))
		return tcpPeer{r.t, near}
	}
}

func (ln pipeListener) Accept() (net.Conn, error) {
	if conn, ok := <-ln.conns; ok {
		return conn, nil
	}
	return nil, net.ErrClosed
}

func (ln pipeListener) Close() error {
	ln.close()
	return nil
}

func (pipeListener) Addr() net.Addr { return &net.UnixAddr{Net: "pipe", Name: "pipe"} }
