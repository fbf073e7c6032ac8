package suite

import (
	"errors"
	"flag"
	"fmt"
	"maps"
	"net"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/goxprt/xprt/bench/internal/meter"
)

// value is a flag that is checked as it is parsed.
type value[T any] struct {
	to    *T
	text  string
	parse func(string) (T, error)
}

func (v *value[T]) String() string { return v.text }

func (v *value[T]) Set(text string) (err error) {
	v.text = text
	*v.to, err = v.parse(text)
	return err
}

// declare adds a flag whose default is written as a user would write it. An empty one leaves *to.
func declare[T any](fs *flag.FlagSet, to *T, name, initial, usage string, parse func(string) (T, error)) {
	v := &value[T]{to: to, parse: parse}
	if initial != "" {
		if err := v.Set(initial); err != nil {
			panic(err)
		}
	}
	fs.Var(v, name, usage)
}

func count(least, most int) func(string) (int, error) {
	return func(text string) (int, error) {
		n, err := strconv.Atoi(text)
		if err != nil || n < least || n > most {
			return 0, fmt.Errorf("want a whole number from %d to %d", least, most)
		}
		return n, nil
	}
}

func size(least, most int) func(string) (int, error) {
	return func(text string) (int, error) {
		n, err := meter.ParseSize(text)
		if err == nil && (n < least || n > most) {
			err = fmt.Errorf("want a size from %s to %s", meter.Bytes(least), meter.Bytes(most))
		}
		return n, err
	}
}

func durationAtLeast(least time.Duration) func(string) (time.Duration, error) {
	return func(text string) (time.Duration, error) {
		d, err := time.ParseDuration(text)
		if err != nil || d < least {
			return 0, fmt.Errorf("want a duration such as 500ms or 2s, of at least %v", least)
		}
		return d, nil
	}
}

// address takes what transport.Listen does, and returns it in one spelling.
func address(text string) (string, error) {
	scheme, rest := "", strings.TrimSpace(text)
	if name, after, ok := strings.Cut(rest, "://"); ok {
		scheme, rest = strings.ToLower(name)+"://", after
	}
	if scheme == "mem://" {
		return scheme + rest, nil
	}
	rest = strings.TrimSuffix(rest, "/")
	_, port, err := net.SplitHostPort(rest)
	if err != nil {
		return "", err
	}
	if _, err := net.LookupPort("tcp", port); err != nil {
		return "", fmt.Errorf("invalid port %q; want 0 to 65535, or the name of a service", port)
	}
	return scheme + rest, nil
}

// tcpAddress is address for plain TCP. It returns a host and a port, or "-" for that.
func tcpAddress(text string) (string, error) {
	if text == "-" {
		return text, nil
	}
	addr, err := address(text)
	if addr = strings.TrimPrefix(addr, "tcp://"); strings.Contains(addr, "://") {
		return "", errors.New("want host:port, on TCP")
	}
	return addr, err
}

func oneOf[T any](choices map[string]T) func(string) (T, error) {
	return func(text string) (T, error) {
		v, ok := choices[text]
		if !ok {
			return v, fmt.Errorf("want one of %s", strings.Join(slices.Sorted(maps.Keys(choices)), ", "))
		}
		return v, nil
	}
}

func listOf[T any](parse func(string) (T, error)) func(string) ([]T, error) {
	return func(text string) (list []T, _ error) {
		for item := range strings.SplitSeq(text, ",") {
			v, err := parse(strings.TrimSpace(item))
			if err != nil {
				return nil, err
			}
			list = append(list, v)
		}
		return list, nil
	}
}
