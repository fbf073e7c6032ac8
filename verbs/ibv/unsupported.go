//go:build !linux || !cgo

package ibv

import (
	"context"
	"fmt"
	"runtime"

	"github.com/goxprt/xprt/verbs"
)

func unsupported() error {
	if runtime.GOOS != "linux" {
		return fmt.Errorf("%w on %s: it needs Linux; use a tcp:// address", verbs.ErrUnsupported, runtime.GOOS)
	}
	return fmt.Errorf("%w: this program was built without cgo; build it with CGO_ENABLED=1 and a C compiler", verbs.ErrUnsupported)
}

func (provider) Listen(string, verbs.ListenOptions) (verbs.Listener, error) {
	return nil, unsupported()
}

func (provider) Resolve(context.Context, string, verbs.PathOptions) (verbs.Endpoint, error) {
	return nil, unsupported()
}
