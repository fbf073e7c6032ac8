//go:build !linux

package soft

import (
	"errors"
	"net"

	"go.uber.org/atomic"
)

// Only Linux has a poller. Elsewhere every socket is a portableSocket, and none of this is called.
const havePoller = false

type (
	poller    struct{}
	sysVector struct{}
)

func newPoller(*atomic.Bool) (*poller, error)                { return nil, errors.ErrUnsupported }
func (*poller) adopt(*net.TCPConn, *tcpLink) (socket, error) { return nil, errors.ErrUnsupported }
func (*poller) poll(bool) bool                               { return false }
func (*poller) arm()                                         {}
func (*poller) close()                                       {}

func deferPortChoice(uintptr) {}
