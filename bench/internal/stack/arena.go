package stack

import (
	"errors"
	"io"
)

// An Arena owns buffers of the kind that a stack moves fastest.
type Arena struct {
	alloc   func(size int) ([]byte, io.Closer, error)
	closers []io.Closer
}

// Arena returns an empty Arena.
func (s Stack) Arena() *Arena { return &Arena{alloc: s.Alloc} }

// ForCaller returns a request that holds the Payload, and room for its reply.
func (a *Arena) ForCaller(spec Spec) (request, buf []byte, err error) {
	if request, err = a.get(spec.Size); err != nil {
		return nil, nil, err
	}
	copy(request, Payload(spec.Size))
	buf, err = a.get(spec.Reply)
	return request, buf, err
}

func (a *Arena) get(size int) ([]byte, error) {
	if a.alloc == nil {
		return make([]byte, size), nil
	}
	p, closer, err := a.alloc(size)
	if closer != nil {
		a.closers = append(a.closers, closer)
	}
	return p, err
}

// Close frees the buffers, which no call may be using.
func (a *Arena) Close() (err error) {
	for _, c := range a.closers {
		err = errors.Join(err, c.Close())
	}
	return err
}
