package stack

import (
	"context"
	"errors"
	"time"
)

// Brief returns s with clients that dial for each call, and close after it. A dial may take as long as patience.
func Brief(s Stack, patience time.Duration) Stack {
	dial := s.Dial
	s.Dial = func(ctx context.Context, url string, spec Spec, path *Path) (Client, error) {
		first, err := dial(ctx, url, spec, path)
		if err != nil {
			return nil, err
		}
		c := &briefClient{provider: first.Counters().Provider}
		c.open, c.end = context.WithCancel(context.Background())
		c.dial = func() (Client, error) {
			ctx, cancel := context.WithTimeout(c.open, patience)
			defer cancel()
			return dial(ctx, url, spec, path)
		}
		return c, first.Close()
	}
	return s
}

type briefClient struct {
	provider string
	dial     func() (Client, error)
	open     context.Context
	end      context.CancelFunc
}

func (b *briefClient) Call(request, buf []byte) ([]byte, error) {
	c, err := b.dial()
	if err != nil {
		return nil, err
	}
	defer context.AfterFunc(b.open, func() { _ = c.Close() })()
	reply, err := c.Call(request, buf)
	return reply, errors.Join(err, c.Close())
}

// Break has nothing to do, since no link outlasts a call.
func (*briefClient) Break() {}

func (b *briefClient) Counters() Counters { return Counters{Provider: b.provider} }

func (b *briefClient) Close() error {
	b.end()
	return nil
}
