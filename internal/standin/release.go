package standin

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
)

// A release is a version of rdma-core, as far as its exported symbols go.
type release struct {
	name     string
	versions []string // of symbols; nil for all
}

var (
	current = release{name: "current"}
	// From libibverbs/libibverbs.map.in and librdmacm/librdmacm.map in rdma-core 28.0.
	release28 = release{name: "28", versions: []string{
		"IBVERBS_1.0", "IBVERBS_1.1", "IBVERBS_1.5", "IBVERBS_1.6", "IBVERBS_1.7", "IBVERBS_1.8",
		"RDMACM_1.0", "RDMACM_1.1", "RDMACM_1.2",
	}}
)

// callLine finds the version and the name in a line of verbs/ibv/calls.h.
var callLine = regexp.MustCompile(`(?m)^\w+\("([\w.]+)", [^,]+, (\w+),`)

// versionScript tells the linker to export those functions of calls.h that the release has.
func (r release) versionScript(calls string) string {
	names := map[string][]string{}
	for _, match := range callLine.FindAllStringSubmatch(calls, -1) {
		version, name := match[1], match[2]
		if r.versions == nil || slices.Contains(r.versions, version) {
			names[version] = append(names[version], name)
		}
	}
	var script strings.Builder
	script.WriteString("STANDIN { global: standin_*; local: *; };\n")
	for _, version := range slices.Sorted(maps.Keys(names)) {
		fmt.Fprintf(&script, "%s { global: %s; };\n", version, strings.Join(names[version], "; "))
	}
	return script.String()
}
