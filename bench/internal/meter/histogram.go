// Package meter holds the benchmarks' instruments: a histogram of durations, a process's use of
// resources, and the way in which figures are printed.
package meter

import (
	"fmt"
	"io"
	"math"
	"math/bits"
	"slices"
	"strings"
	"time"
)

const (
	subBits = 7  // 128 buckets to a power of two: under 1% of error
	topBits = 40 // about 18 minutes; longer durations count as that
)

// A Histogram counts durations without allocating. The zero value is empty.
type Histogram struct {
	counts [(topBits - subBits + 1) << subBits]uint32
	total  uint64
	max    time.Duration
}

func bucket(d time.Duration) int {
	v := uint64(min(max(d, 0), 1<<topBits-1))
	shift := max(bits.Len64(v)-subBits-1, 0)
	return shift<<subBits + int(v>>shift)
}

// floor returns the shortest duration in a bucket.
func floor(i int) time.Duration {
	shift := max(i>>subBits-1, 0)
	return time.Duration(i-shift<<subBits) << shift
}

// Add counts one duration.
func (h *Histogram) Add(d time.Duration) {
	h.counts[bucket(d)]++
	h.total++
	h.max = max(h.max, d)
}

// Merge adds the counts of o.
func (h *Histogram) Merge(o *Histogram) {
	for i, n := range &o.counts {
		h.counts[i] += n
	}
	h.total += o.total
	h.max = max(h.max, o.max)
}

// Count returns how many durations there are.
func (h *Histogram) Count() uint64 { return h.total }

// Quantile returns the duration that a fraction q of them do not exceed, or 0 if there are none.
func (h *Histogram) Quantile(q float64) time.Duration {
	rank := uint64(math.Ceil(q * float64(h.total)))
	if rank >= h.total {
		return h.max
	}
	var seen uint64
	for i, n := range &h.counts {
		if seen += uint64(n); n > 0 && seen >= rank {
			return min((floor(i)+floor(i+1))/2, h.max)
		}
	}
	return h.max
}

// A Bar counts the durations from From up to the next bar's.
type Bar struct {
	From  time.Duration `json:"from_ns"`
	Count uint64        `json:"count"`
}

// Bars returns the counts, two bars to a power of two, from the shortest duration to the longest.
func (h *Histogram) Bars() []Bar {
	const width = 1 << (subBits - 1)
	var bars []Bar
	for i := 0; h.total > 0 && i <= bucket(h.max); i += width {
		bar := Bar{From: floor(i)}
		for _, n := range h.counts[i : i+width] {
			bar.Count += uint64(n)
		}
		if bar.Count > 0 || bars != nil {
			bars = append(bars, bar)
		}
	}
	return bars
}

// Draw prints bars as text. The last thousandth shares one line.
func Draw(w io.Writer, bars []Bar) {
	var total, tallest uint64
	for _, b := range bars {
		total, tallest = total+b.Count, max(tallest, b.Count)
	}
	left := total
	for _, b := range bars {
		more := " "
		if left <= total/1000 {
			b.Count, more = left, "+"
		}
		length := min((b.Count*40+tallest-1)/tallest, 40)
		fmt.Fprintf(w, "  %9s%s %6.2f%% %s\n", Time(b.From), more,
			100*float64(b.Count)/float64(total), strings.Repeat("#", int(length)))
		if left -= b.Count; left == 0 {
			return
		}
	}
}

// Median returns the median of the figure that f takes from each element, or 0 if there are none.
func Median[E any, N ~int64 | ~float64](list []E, f func(E) N) N {
	if len(list) == 0 {
		return 0
	}
	v := make([]N, len(list))
	for i, e := range list {
		v[i] = f(e)
	}
	slices.Sort(v)
	return (v[(len(v)-1)/2] + v[len(v)/2]) / 2
}
