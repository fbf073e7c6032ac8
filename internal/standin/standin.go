// Package standin builds a stand-in for libibverbs and librdmacm, so that tests and benchmarks can
// run package ibv at native speed with no device. No package that users import may import it.
//
// The stand-in is one device inside one process. It has every IP address and opens no socket. A
// transfer is done by the time its post returns, so it shows nothing of a wire's timing or losses.
// A process gets it by starting with the variables from [Library.Env].
package standin

import (
	"bytes"
	"cmp"
	"embed"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// A Profile names a driver whose limits and traits the stand-in imitates. See c/profile.c.
type Profile string

// The profiles.
const (
	Ideal      Profile = "ideal" // checks no keys, and is the one to benchmark on
	Mlx5       Profile = "mlx5"
	Mlx5NoECE  Profile = "mlx5-no-ece" // with firmware that has no enhanced connection establishment
	BnxtRe     Profile = "bnxt_re"
	IrdmaRoCE  Profile = "irdma-roce"
	IrdmaIWARP Profile = "irdma-iwarp"
	SoftRoCE   Profile = "rxe"          // imitates only that a post is a write to the device's file
	RdmaCore28 Profile = "rdma-core-28" // Mlx5, behind libraries that lack all later symbols
)

// A DMA says how much of each transfer the stand-in carries out.
type DMA string

// The choices of [DMA].
const (
	Copy DMA = "copy"
	Free DMA = "free" // only the first 256 bytes, so that a benchmark does not time the copy
	Cold DMA = "cold" // as Free, and on x86 the rest is evicted from the caches, at the poster's cost
)

const (
	profileVariable = "XPRT_STANDIN"
	libraryName     = "libibverbs.so.1"
)

// Running reports whether this process was started on the stand-in.
func Running() bool { return os.Getenv(profileVariable) != "" }

//go:embed c limit
var sources embed.FS

// A Library is a built stand-in.
type Library struct{ dir string }

// Build compiles the stand-in into dir, which must be empty. It needs the go command, a C compiler
// and a working directory inside this module.
func Build(dir string) (Library, error) {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return Library{}, err
	}
	headers, err := output("go", "list", "-f", "{{.Dir}}", "github.com/goxprt/xprt/verbs/ibv")
	if err != nil {
		return Library{}, err
	}
	calls, err := os.ReadFile(filepath.Join(headers, "calls.h"))
	if err != nil {
		return Library{}, err
	}
	object, err := compile(dir, headers)
	if err != nil {
		return Library{}, err
	}
	for _, r := range []release{current, release28} {
		if err := link(object, filepath.Join(dir, r.name), r.versionScript(string(calls))); err != nil {
			return Library{}, err
		}
	}
	l := Library{dir}
	return l, l.linkLimit(headers)
}

// Env returns the variables to add to the environment of a process that is to run on the stand-in.
func (l Library) Env(p Profile, dma DMA) []string {
	r := current
	if p == RdmaCore28 {
		r, p = release28, Mlx5
	}
	return []string{
		"LD_LIBRARY_PATH=" + filepath.Join(l.dir, r.name),
		profileVariable + "=" + string(p),
		profileVariable + "_DMA=" + string(dma),
		limitVariable + "=" + l.limit(),
	}
}

// compile makes one unit of all the files, which is quicker, and lets the data path be inlined.
func compile(dir, headers string) (object string, err error) {
	if err := os.CopyFS(dir, sources); err != nil {
		return "", err
	}
	files, err := fs.Glob(sources, "c/*.c")
	if err != nil {
		return "", err
	}
	var unit bytes.Buffer
	for _, file := range files {
		fmt.Fprintf(&unit, "#include %q\n", file)
	}
	source, object := filepath.Join(dir, "all.c"), filepath.Join(dir, "all.o")
	if err := os.WriteFile(source, unit.Bytes(), 0o644); err != nil {
		return "", err
	}
	return object, cc("-O2", "-g", "-fPIC", "-fno-semantic-interposition", "-fno-strict-aliasing", "-D_GNU_SOURCE",
		"-I", headers, "-c", "-o", object, source)
}

// link makes one library under both names.
func link(object, dir, versionScript string) error {
	if err := os.Mkdir(dir, 0o755); err != nil {
		return err
	}
	script := filepath.Join(dir, "versions")
	if err := os.WriteFile(script, []byte(versionScript), 0o644); err != nil {
		return err
	}
	err := cc("-shared", "-pthread", "-Wl,-soname,"+libraryName, "-Wl,--version-script="+script, "-Wl,--no-undefined-version",
		"-o", filepath.Join(dir, libraryName), object)
	if err != nil {
		return fmt.Errorf("the stand-in must define every function of verbs/ibv/calls.h: %w", err)
	}
	return os.Symlink(libraryName, filepath.Join(dir, "librdmacm.so.1"))
}

func cc(args ...string) error {
	command := strings.Fields(cmp.Or(os.Getenv("CC"), "cc"))
	_, err := output(command[0], append(command[1:], args...)...)
	return err
}

func output(name string, args ...string) (string, error) {
	var complaints bytes.Buffer
	cmd := exec.Command(name, args...)
	cmd.Stderr = &complaints
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s: %w\n%s", cmd, err, &complaints)
	}
	return strings.TrimSpace(string(out)), nil
}
