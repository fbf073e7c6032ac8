package transport

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestPortions(t *testing.T) {
	for _, tt := range []struct {
		why                string
		loan, write, first int // in KiB
	}{
		{"a short tail goes along", 64, 66, 66},
		{"a longer one is evened out", 64, 72, 36},
		{"one that is worth a loan is not", 64, 80, 64},
		{"nor one that would cost the first its loan", 16, 24, 16},
	} {
		c := Conn{channel: &channel{loanSize: tt.loan << 10}}
		assert.Equal(t, tt.first<<10, c.portionLocked(tt.write<<10), tt.why)
	}
}
