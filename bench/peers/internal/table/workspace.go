package table

import (
	"embed"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/goxprt/xprt/bench/internal/suite"
	"github.com/goxprt/xprt/internal/standin"
)

//go:embed c
var sources embed.FS

// A lazyPath makes a file or directory when it is first needed, and returns its path.
type lazyPath func() (string, error)

// A workspace holds what the benchmarks share, and builds the programs that they run.
type workspace struct {
	// dir holds temporary files, and is set before any benchmark runs.
	dir string
	// duration is the length of the shortest rounds.
	duration time.Duration
	quota    cpuQuota

	today, release        *sourceTree
	idealCard             func() (standin.Library, error)
	bareLoop, tirpcEchoes lazyPath
}

// A sourceTree is a version of xprt.
type sourceTree struct {
	bench    lazyPath
	gateTest lazyPath // the gate is not public, so its package's own benchmark measures it
}

func newWorkspace() *workspace {
	w := new(workspace)
	w.today = &sourceTree{os.Executable, w.goProgram("gate", repository, "./internal/epoch", "test", "-c")}
	released := sync.OnceValues(w.checkOutRelease)
	w.release = &sourceTree{w.goProgram("release", released, "./bench", "build"), w.goProgram("release-gate", released, "./internal/epoch", "test", "-c")}
	w.idealCard = sync.OnceValues(func() (standin.Library, error) { return suite.IdealCard(filepath.Join(w.dir, "standin")) })
	w.bareLoop = w.cProgram("bare", "librdmacm-dev", "-lrdmacm", "-libverbs")
	w.tirpcEchoes = w.cProgram("tirpc", "libtirpc-dev", "-I/usr/include/tirpc", "-pthread", "-ltirpc")
	return w
}

func (w *workspace) cleanUp() error { return errors.Join(w.quota.remove(), os.RemoveAll(w.dir)) }

// durationFlag returns the flag for a round of n times the shortest.
func (w *workspace) durationFlag(n int) string {
	return fmt.Sprintf(" -duration %v", time.Duration(n)*w.duration)
}

// program prefers one that is on PATH, since the guest has no compiler.
func (w *workspace) program(name string, build func(path string) error) lazyPath {
	return sync.OnceValues(func() (string, error) {
		if path, err := exec.LookPath("xprt-" + name); err == nil {
			return path, nil
		}
		path := filepath.Join(w.dir, "xprt-"+name)
		return path, build(path)
	})
}

func (w *workspace) cProgram(name, debianPackage string, flags ...string) lazyPath {
	return w.program(name, func(path string) error {
		dir := filepath.Join(w.dir, name)
		if err := os.CopyFS(dir, sources); err != nil {
			return err
		}
		words := []string{"cc", "-O2", "-Wall", "-o", path, filepath.Join(dir, "c", name+".c")}
		if _, err := output(slices.Concat(words, flags)...); err != nil {
			return fmt.Errorf("%w; on Debian: apt-get install gcc %s", err, debianPackage)
		}
		return nil
	})
}

func (w *workspace) goProgram(name string, root lazyPath, pkg string, command ...string) lazyPath {
	return w.program(name, func(path string) error {
		dir, err := root()
		if err != nil {
			return err
		}
		// With -trimpath the build cache serves a later run, whose release lies in another directory.
		_, _, err = runWithin(buildLimit, slices.Concat([]string{"go", "-C", dir}, command, []string{"-trimpath", "-o", path, pkg})...)
		return err
	})
}

func (w *workspace) checkOutRelease() (string, error) {
	root, err := repository()
	if err != nil {
		return "", err
	}
	commit, err := os.ReadFile(filepath.Join(root, "scripts", "released-commit"))
	if err != nil {
		return "", err
	}
	archive := filepath.Join(w.dir, "release.tar")
	if _, err := output("git", "-C", root, "archive", "--prefix=release/", "-o", archive, strings.TrimSpace(string(commit))); err != nil {
		return "", err
	}
	_, err = output("tar", "-x", "-f", archive, "-C", w.dir)
	return filepath.Join(w.dir, "release"), err
}

func repository() (string, error) {
	out, err := output("go", "list", "-m", "-f", "{{.Dir}}", "github.com/goxprt/xprt")
	if err != nil {
		return "", fmt.Errorf("run this within xprt's repository: %w", err)
	}
	return strings.TrimSpace(string(out)), nil
}
