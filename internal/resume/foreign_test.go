package resume

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/soft"
	"github.com/goxprt/xprt/verbs/verbstest"
)

// A stub is a protocol, its channel and a link's handler, each doing as little as it can.
type stub struct {
	attach  func(*link.Link)
	receive func(msg []byte)
}

func (s *stub) Attach(l *link.Link, _ Peer) (Channel, error) {
	s.attach(l)
	return s, nil
}

func (s *stub) Receive(msg []byte)         { s.receive(msg) }
func (*stub) AppendState(b []byte) []byte  { return b }
func (*stub) End(error)                    {}
func (*stub) Polled()                      {}
func (*stub) Tick(bool)                    {}
func (*stub) Awaits() bool                 { return false }
func (*stub) Close()                       {}
func (*stub) Refused()                     {}
func (*stub) Confirmed([]byte) error       { return nil }
func (*stub) Owed() (bool, int)            { return false, 0 }
func (*stub) Traffic() (_, _ uint64)       { return 0, 0 }
func (*stub) Silent(time.Duration)         {}
func (*stub) Heard()                       {}
func (*stub) Down()                        {}
func (*stub) Stopped()                     {}
func (*stub) Drained(time.Duration, error) {}

// A caller that Attach wakes may send, and be answered, before Attach has returned.
func TestForeignPeerAnswersDuringAttach(t *testing.T) {
	device := verbstest.Inject(verbstest.Audited(t, soft.NewMem(soft.Personality{})))
	shape := link.Shape{RecvDepth: 4, RecvSize: 1024, RecvBatch: 1, SendDepth: 4, SmallSendSize: 64}
	svc := Service{ID: codec.ServiceRPC, Shape: shape, LowMemory: shape, Foreign: new(Foreign)}
	cfg, err := Resolve(&Options[Change]{Provider: device})
	require.NoError(t, err)
	ln, err := device.Listen("foreign", verbs.ListenOptions{})
	require.NoError(t, err)
	defer ln.Close()

	resources := link.NewResources(cfg.Links(svc))
	defer resources.Release()
	answered, accepted := make(chan struct{}), make(chan struct{})
	var far *link.Link
	go func() {
		defer close(accepted)
		ep, _, err := ln.Next()
		if assert.NoError(t, err) {
			far, err = resources.Open(t.Context(), ep, link.Accepted, &stub{receive: func([]byte) {
				far.SendHandshake([]byte("reply"))
				close(answered)
			}})
			assert.NoError(t, err)
			assert.NoError(t, far.Accept(verbs.ConnParams{}))
		}
	}()

	got := make(chan string, 1)
	var session *Session
	svc.Foreign.Start = func(s *Session) Protocol {
		session = s
		return &stub{receive: func(msg []byte) { got <- string(msg) }, attach: func(l *link.Link) {
			l.SendHandshake([]byte("call"))
			<-answered
			time.Sleep(20 * time.Millisecond) // a chance for the handler to get it wrong
		}}
	}
	require.NoError(t, Dial(t.Context(), "mem://foreign", cfg, svc, func(*Session) Protocol { return new(stub) }))
	select {
	case msg := <-got:
		assert.Equal(t, "reply", msg)
	case <-time.After(time.Minute):
		t.Error("the reply was taken for a violation")
	}
	session.End(nil)
	<-session.Done()
	<-accepted
	far.Fail(errOver)
	<-far.Done()
}
