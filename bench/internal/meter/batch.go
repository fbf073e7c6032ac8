package meter

import "time"

// A Cost is that of one operation.
type Cost struct {
	// Nanos is the time in the median batch.
	Nanos float64 `json:"ns"`
	// CPUNanos is the mean CPU time of the whole process.
	CPUNanos float64 `json:"cpu_ns"`
}

// BatchSize is small, so that most batches escape preemption.
const BatchSize = 20

// A Batch does BatchSize operations, and returns how much of its time counts.
type Batch func() (time.Duration, error)

// Whole makes a Batch whose time all counts.
func Whole(operation func() error) Batch {
	return func() (time.Duration, error) {
		began := time.Now()
		for range BatchSize {
			if err := operation(); err != nil {
				return 0, err
			}
		}
		return time.Since(began), nil
	}
}

// Measure repeats b for the given length, after a warm-up of a quarter of that.
func (b Batch) Measure(length time.Duration) (Cost, error) {
	if _, err := b.repeat(length / 4); err != nil {
		return Cost{}, err
	}
	return b.repeat(length)
}

func (b Batch) repeat(length time.Duration) (Cost, error) {
	times := make([]time.Duration, 0, 1<<16)
	var counted, elapsed time.Duration
	before, began := cpuTime(), time.Now()
	for elapsed <= length {
		t, err := b()
		if err != nil {
			return Cost{}, err
		}
		times = append(times, t)
		counted += t
		elapsed = time.Since(began)
	}
	busyCores := float64(cpuTime()-before) / float64(elapsed)
	return Cost{
		Nanos:    Median(times, func(t time.Duration) float64 { return float64(t) }) / BatchSize,
		CPUNanos: busyCores * float64(counted) / float64(len(times)) / BatchSize,
	}, nil
}
