package stack

import (
	"context"
	"errors"
	"time"
)

// DialPerCall returns s with clients that dial for each call, and close after it. A dial may take as long as timeout.
func DialPerCall(s Stack, timeout time.Duration) Stack {
	dial := s.Dial
	s.Dial = func(ctx context.Context, url string, spec Spec, path *Path) (Client, error) {
		first, err := dial(ctx, url, spec, path)
		if err != nil {
			return nil, err
		}
		c := &perCallClient{provider: first.Counters().Provider}
		c.open, c.end = context.WithCancel(context.Background())
		c.dial = func() (Client, error) {
			ctx, cancel := context.WithTimeout(c.open, timeout)
			defer cancel()
			return dial(ctx, url, spec, path)
		}
		return c, first.Close()
	}
	return s
}

type perCallClient struct {
	provider string
	dial     func() (Client, error)
	open     context.Context
	end      context.CancelFunc
}

func (p *perCallClient) Call(request, buf []byte) ([]byte, error) {
	c, err := p.dial()
	if err != nil {
		return nil, err
	}
	defer context.AfterFunc(p.open, func() { _ = c.Close() })()
	reply, err := c.Call(request, buf)
	return reply, errors.Join(err, c.Close())
}

// Break has nothing to do, since no link outlasts a call.
func (*perCallClient) Break() {}

func (p *perCallClient) Counters() Counters { return Counters{Provider: p.provider} }

func (p *perCallClient) Close() error {
	p.end()
	return nil
}
