// Apilist prints the module's exported API, one name to a line, as api.txt records it.
package main

import (
	"fmt"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"log"
	"os"
	"os/exec"
	"slices"
	"strings"
)

func main() {
	list := exec.Command("go", "list", "-export", "-deps", "-f", "{{.ImportPath}} {{.Name}} {{.DepOnly}} {{.Export}}", "./...")
	list.Stderr = os.Stderr
	out, err := list.Output()
	if err != nil {
		log.Fatal(err)
	}
	exports := map[string]string{}
	var public []string
	for line := range strings.Lines(string(out)) {
		f := strings.SplitN(strings.TrimSuffix(line, "\n"), " ", 4)
		if exports[f[0]] = f[3]; f[1] != "main" && f[2] == "false" && f[3] != "" && !strings.Contains(f[0], "/internal/") {
			public = append(public, f[0])
		}
	}
	packages := importer.ForCompiler(token.NewFileSet(), "gc", func(path string) (io.ReadCloser, error) {
		return os.Open(exports[path])
	})
	var lines []string
	for _, path := range public {
		pkg, err := packages.Import(path)
		if err != nil {
			log.Fatal(err)
		}
		for _, name := range pkg.Scope().Names() {
			if obj := pkg.Scope().Lookup(name); obj.Exported() {
				lines = append(lines, describe(obj)...)
			}
		}
	}
	slices.Sort(lines)
	fmt.Println(strings.Join(lines, "\n"))
}

// describe looks through aliases, since what an alias offers is part of the promise.
func describe(obj types.Object) []string {
	name := obj.Pkg().Name() + "." + obj.Name()
	switch obj := obj.(type) {
	case *types.Const:
		return []string{fmt.Sprintf("%s const %s = %s", name, spell(obj.Type()), obj.Val())}
	case *types.TypeName:
		return members(name, obj.Type())
	}
	return []string{name + " " + spell(obj.Type())}
}

func members(name string, t types.Type) (lines []string) {
	kind := spell(t.Underlying())
	switch u := t.Underlying().(type) {
	case *types.Struct:
		kind = "struct"
		for f := range u.Fields() {
			if f.Exported() {
				lines = append(lines, name+"."+f.Name()+" "+spell(f.Type()))
			}
		}
	case *types.Interface:
		kind = fmt.Sprintf("interface of %d methods", u.NumMethods()) // a new one breaks implementers
	}
	if !types.IsInterface(t) {
		t = types.NewPointer(t)
	}
	for m := range types.NewMethodSet(t).Methods() {
		if m.Obj().Exported() {
			lines = append(lines, name+"."+m.Obj().Name()+" "+spell(m.Type()))
		}
	}
	return append(lines, name+" type "+kind)
}

func spell(t types.Type) string { return types.TypeString(t, (*types.Package).Name) }
