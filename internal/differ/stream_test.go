//go:build unix

package differ_test

import (
	"testing"

	"github.com/goxprt/xprt/internal/differ"
)

func TestWriteCloseAndExitFaresAsOnTCP(t *testing.T) { differ.RunStreams(t) }
