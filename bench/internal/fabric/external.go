package fabric

import (
	"fmt"
	"os/exec"
	"strconv"
	"strings"
)

// External returns real paths. Each address is one of the server's hosts with any options, such as
// "198.51.100.2?source=198.51.100.1". The program is run with a path's index and "silent" or "up".
// A real path cannot be made to report an error, so one that is Dead is only silent.
func External(addresses []string, program string) *Fabric {
	f := new(Fabric)
	for i, address := range addresses {
		f.paths = append(f.paths, &external{index: i, address: address, program: program})
	}
	return f
}

type external struct {
	index   int
	address string
	program string
	silent  bool
}

func (e *external) route(url string) (string, error) {
	scheme, _, _ := strings.Cut(url, "://")
	host, options, _ := strings.Cut(e.address, "?")
	port := url[strings.LastIndexByte(url, ':'):]
	return strings.TrimSuffix(scheme+"://"+host+port+"?"+options, "?"), nil
}

func (e *external) set(s State) error {
	silent := s != Up
	if silent == e.silent {
		return nil
	}
	if silent {
		s = Silent
	}
	cmd := exec.Command(e.program, strconv.Itoa(e.index), string(s))
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%v: %w: %q", cmd, err, out)
	}
	e.silent = silent
	return nil
}

func (e *external) close() error { return e.set(Up) }
