package meter

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"
)

// Number prints three significant digits, or a whole number with commas.
func Number(v float64) string {
	switch size := math.Abs(v); {
	case v == 0:
		return "0"
	case size < 0.1:
		return fmt.Sprintf("%.3f", v)
	case size < 9.995:
		return fmt.Sprintf("%.2f", v)
	case size < 99.95:
		return fmt.Sprintf("%.1f", v)
	}
	return Count(int64(math.Round(v)))
}

// Count prints a whole number with commas.
func Count[N ~int | ~int64 | ~uint64](n N) string {
	s := strconv.FormatInt(int64(n), 10)
	for i := len(s) - 3; i > 0 && s[i-1] != '-'; i -= 3 {
		s = s[:i] + "," + s[i:]
	}
	return s
}

// Time prints a duration to three digits.
func Time(d time.Duration) string {
	switch {
	case d < time.Microsecond:
		return Count(d) + " ns"
	case d < time.Millisecond:
		return Number(float64(d)/1e3) + " µs"
	case d < time.Second:
		return Number(float64(d)/1e6) + " ms"
	}
	return Number(d.Seconds()) + " s"
}

// Bytes prints a size in binary units.
func Bytes[N ~int | ~int64 | ~uint64](n N) string {
	v, units := int64(n), []string{"B", "KiB", "MiB", "GiB"}
	i := 0
	for i < len(units)-1 && max(v, -v)>>(10*(i+1)) > 0 {
		i++
	}
	unit := int64(1) << (10 * i)
	if v%unit == 0 {
		return Count(v/unit) + " " + units[i]
	}
	return Number(float64(v)/float64(unit)) + " " + units[i]
}

// ParseSize reads a number with an optional binary unit: 64, 4k, 4KiB, 1M.
func ParseSize(text string) (int, error) {
	s := strings.TrimSuffix(strings.TrimSuffix(strings.ToLower(strings.TrimSpace(text)), "b"), "i")
	shift := 0
	if s != "" {
		if i := strings.IndexByte("kmg", s[len(s)-1]); i >= 0 {
			s, shift = s[:len(s)-1], 10*(i+1)
		}
	}
	n, err := strconv.ParseUint(strings.TrimSpace(s), 10, 31-shift)
	if err != nil {
		return 0, fmt.Errorf("%q is not a size such as 64, 4k or 1M", text)
	}
	return int(n) << shift, nil
}
