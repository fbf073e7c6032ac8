package table

import (
	"embed"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"sync"

	"github.com/goxprt/xprt/bench/internal/suite"
)

//go:embed c
var sources embed.FS

// A workshop builds what is written in C, each part when a probe first needs it.
type workshop struct {
	dir string // for temporary files; set before any probe runs

	idealCard             func() (env []string, _ error)
	bareLoop, tirpcEchoes func() (path string, _ error)
}

func newWorkshop() *workshop {
	w := new(workshop)
	w.idealCard = sync.OnceValues(func() ([]string, error) { return suite.IdealCard(filepath.Join(w.dir, "standin")) })
	w.bareLoop = w.program("bare", "librdmacm-dev", "-lrdmacm", "-libverbs")
	w.tirpcEchoes = w.program("tirpc", "libtirpc-dev", "-I/usr/include/tirpc", "-pthread", "-ltirpc")
	return w
}

// program prefers one that is on PATH, since the guest has no compiler.
func (w *workshop) program(name, debianPackage string, flags ...string) func() (string, error) {
	return sync.OnceValues(func() (string, error) {
		if path, err := exec.LookPath("xprt-" + name); err == nil {
			return path, nil
		}
		dir := filepath.Join(w.dir, name)
		if err := os.CopyFS(dir, sources); err != nil {
			return "", err
		}
		path := filepath.Join(dir, "xprt-"+name)
		words := []string{"cc", "-O2", "-Wall", "-o", path, filepath.Join(dir, "c", name+".c")}
		if _, err := output(slices.Concat(words, flags)...); err != nil {
			return "", fmt.Errorf("%w; on Debian: apt-get install gcc %s", err, debianPackage)
		}
		return path, nil
	})
}

func (w *workshop) tirpc(size, callers int) *probe {
	return &probe{"libtirpc", func() (figures, error) {
		path, err := w.tirpcEchoes()
		if err != nil {
			return nil, err
		}
		v, err := printedNumbers(2, path, fmt.Sprint(size), fmt.Sprint(callers), fmt.Sprint(rpcMillis))
		if err != nil {
			return nil, err
		}
		return figures{perSecond: v[0], cpuTime: v[1] / 1e3}, nil
	}}
}
