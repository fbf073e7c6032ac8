package soft_test

import (
	"testing"

	"github.com/goxprt/xprt/verbs/soft"
	"github.com/goxprt/xprt/verbs/verbstest"
)

func TestConformance(t *testing.T) {
	for _, p := range soft.Personalities() {
		t.Run("mem/"+p.Name, func(t *testing.T) { verbstest.Conformance(t, soft.NewMem(p), "conformance") })
		t.Run("tcp/"+p.Name, func(t *testing.T) { verbstest.Conformance(t, soft.NewTCP(p), "127.0.0.1:0") })
		t.Run("portable/"+p.Name, func(t *testing.T) { verbstest.Conformance(t, soft.NewPortableTCP(p), "127.0.0.1:0") })
	}
}
