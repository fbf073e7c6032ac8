// Package docs_test checks the manual: its Go code compiles, and its links lead somewhere.
package docs_test

import (
	"encoding/json"
	"fmt"
	"go/ast"
	"go/format"
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

const module = "github.com/goxprt/xprt/"

// importable is the packages that a block may use without showing the import.
var importable = []string{
	"bytes", "context", "errors", "io", "net", "net/http", "strings", "sync", "testing", "time",
	"google.golang.org/grpc",
	module + "examples/grpc/storepb",
	module + "transport",
	module + "transport/rpc",
	module + "transport/rpc/typed",
	module + "transport/rpc/xgrpc",
	module + "transport/rpc/xotel",
	module + "verbs/soft",
	module + "verbs/verbstest",
}

var (
	codeBlock = regexp.MustCompile("(?ms)^ *```(\\w*)\n(.*?)^ *```$")
	link      = regexp.MustCompile(`\]\(([^):]+)\)`) // without a scheme
	heading   = regexp.MustCompile(`(?m)^#+ (.*)$`)
	notInSlug = regexp.MustCompile(`[^\w -]`)
)

// pages returns the absolute paths of the README, the changelog and the pages of docs.
func pages(t *testing.T) []string {
	root, err := filepath.Abs("..")
	require.NoError(t, err)
	top, err := filepath.Glob(filepath.Join(root, "*.md"))
	require.NoError(t, err)
	manual, err := filepath.Glob(filepath.Join(root, "docs", "*.md"))
	require.NoError(t, err)
	return append(top, manual...)
}

func read(t *testing.T, file string) string {
	text, err := os.ReadFile(file)
	require.NoError(t, err)
	return string(text)
}

// A Go block is a whole program, or top-level declarations. Those of one page make one package,
// which exists only in an overlay.
func TestGoBlocksCompile(t *testing.T) {
	// The test cache sees what this process reads, but not what the compiler does.
	for _, dir := range []string{"../transport", "../verbs", "../examples"} {
		require.NoError(t, filepath.WalkDir(dir, func(_ string, _ fs.DirEntry, err error) error { return err }))
	}

	scratch := t.TempDir()
	files := map[string]string{}
	var packages []string
	for _, page := range pages(t) {
		text := read(t, page)
		dir := page + ".blocks"
		for _, at := range codeBlock.FindAllStringSubmatchIndex(text, -1) {
			if text[at[2]:at[3]] != "go" {
				continue
			}
			line := 1 + strings.Count(text[:at[4]], "\n")
			name := fmt.Sprintf("block%d.go", len(files))
			source := goFile(t, fmt.Sprintf("%s:%d", page, line), text[at[4]:at[5]])
			require.NoError(t, os.WriteFile(filepath.Join(scratch, name), []byte(source), 0o666))
			files[filepath.Join(dir, name)] = filepath.Join(scratch, name)
			packages = append(packages, dir)
		}
	}
	require.NotEmpty(t, packages)

	overlay, err := json.Marshal(struct{ Replace map[string]string }{files})
	require.NoError(t, err)
	overlayFile := filepath.Join(scratch, "overlay.json")
	require.NoError(t, os.WriteFile(overlayFile, overlay, 0o666))
	args := append([]string{"build", "-overlay", overlayFile}, packages...)
	out, err := exec.CommandContext(t.Context(), "go", args...).CombinedOutput()
	require.NoError(t, err, "%s", out)
}

// goFile makes a source file of a block, whose errors are reported at its place in the manual.
func goFile(t *testing.T, place, block string) string {
	formatted, err := format.Source([]byte(block))
	require.NoError(t, err, place)
	require.Equal(t, string(formatted), block, "%s is not formatted by gofmt", place)

	const clause = "package blocks\n" // not main, which would be linked
	body, whole := strings.CutPrefix(block, "package main")
	body = "//line " + place + "\n" + body
	if whole {
		return clause + body
	}

	file, err := parser.ParseFile(token.NewFileSet(), "", clause+body, parser.SkipObjectResolution)
	require.NoError(t, err, "a block must be a program or top-level declarations")
	used := map[string]bool{}
	for node := range ast.Preorder(file) {
		if selector, ok := node.(*ast.SelectorExpr); ok {
			used[fmt.Sprint(selector.X)] = true
		}
	}
	var imports strings.Builder
	for _, pkg := range importable {
		if used[path.Base(pkg)] {
			fmt.Fprintf(&imports, "import %q\n", pkg)
		}
	}
	return clause + imports.String() + body
}

func TestLinksLeadSomewhere(t *testing.T) {
	for _, page := range pages(t) {
		for _, match := range link.FindAllStringSubmatch(prose(t, page), -1) {
			file, anchor, _ := strings.Cut(match[1], "#")
			target := page
			if file != "" {
				target = filepath.Join(filepath.Dir(page), file)
			}
			if _, err := os.Stat(target); err != nil {
				t.Errorf("%s links to %s: %v", page, match[1], err)
			} else if anchor != "" && !anchors(t, target)[anchor] {
				t.Errorf("%s links to %s: there is no such heading", page, match[1])
			}
		}
	}
}

func prose(t *testing.T, page string) string { return codeBlock.ReplaceAllString(read(t, page), "") }

// anchors returns the names that GitHub gives to a page's headings.
func anchors(t *testing.T, page string) map[string]bool {
	names := map[string]bool{}
	for _, match := range heading.FindAllStringSubmatch(prose(t, page), -1) {
		name := notInSlug.ReplaceAllString(strings.ToLower(match[1]), "")
		names[strings.ReplaceAll(name, " ", "-")] = true
	}
	return names
}
