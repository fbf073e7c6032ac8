package table

import (
	"fmt"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/goxprt/xprt/bench/internal/meter"
)

// tools are the peers on an RDMA device that come with perftest and rdmacm-utils.
var tools = []string{"ib_send_lat", "ib_send_bw", "ib_write_bw", "ib_read_bw", "ib_read_lat", "rstream"}

// A device is where the RDMA rows run.
type device struct {
	*workspace
	ip    string
	bare  string
	scale int // multiplies the tools' iteration counts, which suit an emulated CPU
	port  int // the last one used
	// ownHardware says that it is not the guest's, which alone has a second path to silence.
	ownHardware bool
}

func (d *device) bareConnects(name string, atOnce, rounds int) *benchmark {
	return &benchmark{name, func(*sourceTree) (figures, error) {
		v, err := printedNumbers(rounds+1, d.bare, d.ip, strconv.Itoa(atOnce), strconv.Itoa(rounds))
		if err != nil {
			return nil, err
		}
		ms := meter.Median(v[:rounds], func(ns float64) float64 { return ns / 1e6 })
		return figures{allBack: ms, pauseMedian: ms, cpuTime: v[rounds] / 1e3}, nil
	}}
}

// perftest runs one of its programs with the connection manager, as xprt connects.
func (d *device) perftest(name, program string, size, iterations int, options string) *benchmark {
	words := strings.Fields(fmt.Sprintf("%s -R -F -s %d -n %d %s", program, size, iterations*d.scale, options))
	return d.pair(name, words, nil, []string{d.ip}, func(out string) figures { return readPerftest(out, size) })
}

// readLatency runs ib_read_lat, whose figures are of a whole round trip, where the others' are of half.
func (d *device) readLatency(size, iterations int) *benchmark {
	b := d.perftest("ib_read_lat", "ib_read_lat", size, iterations, "")
	return &benchmark{b.name, func(t *sourceTree) (figures, error) {
		f, err := b.run(t)
		return figures{roundTrip: f[halfMedian], cpuTime: f[cpuTime] / 2}, err
	}}
}

func readPerftest(out string, size int) figures {
	for line := range strings.Lines(out) {
		switch v := numbers(line); {
		case len(v) == 0 || v[0] != float64(size):
		case len(v) == 9 && v[4] > 0: // bytes, iterations, least, most, median, mean, ...
			return figures{halfMedian: v[4], halfMean: v[5], period: 2 * v[5]}
		case len(v) == 5 && v[3] > 0: // bytes, iterations, peak and mean MiB/s, millions of messages a second
			return figures{bandwidth: v[3] * (1 << 20) / 1e6, perSecond: v[4] * 1e6, period: float64(size) / v[3] * 1e6 / (1 << 20)}
		}
	}
	return nil
}

// rstream sends count transfers one way and then count back, iterations times.
func (d *device) rstream(size, count, iterations int) *benchmark {
	words := strings.Fields(fmt.Sprintf("rstream -S %d -C %d -I %d", size, count, iterations*d.scale))
	return d.pair("rstream", words, []string{"-b", d.ip}, []string{"-s", d.ip}, func(out string) figures {
		f := readRstream(out, size)
		if f != nil && count == 1 { // an operation is then a round trip
			f[period] *= 2
		}
		return f
	})
}

func readRstream(out string, size int) figures {
	for line := range strings.Lines(out) {
		// The last column is the microseconds for one transfer in one direction.
		if v := numbers(line); strings.HasPrefix(line, "custom") && len(v) > 0 && v[len(v)-1] > 0 {
			each := v[len(v)-1]
			return figures{halfMean: each, bandwidth: float64(size) / each, period: each}
		}
	}
	return nil
}

// pair makes a benchmark of a tool that is both server and client. The tools do not say when they
// listen, and under emulation perftest now and then fails to calibrate its clock and prints zeros,
// so a failed round is tried again with a longer head start.
func (d *device) pair(name string, words, server, client []string, read func(string) figures) *benchmark {
	const attempts, limit = 4, 30 * time.Second
	attempt := func(headStart time.Duration) (figures, error) {
		d.port++
		words := slices.Concat(words, []string{"-p", strconv.Itoa(d.port)})
		cmd := exec.Command(words[0], slices.Concat(words[1:], server)...)
		if err := cmd.Start(); err != nil {
			return nil, err
		}
		time.Sleep(headStart)
		began := time.Now()
		out, cpu, err := runWithin(limit, slices.Concat(words, client)...)
		elapsed := time.Since(began)
		_, _ = cmd.Process.Kill(), cmd.Wait() // the client's result is what counts
		if err != nil {
			return nil, err
		}
		f := read(string(out))
		if f == nil {
			return nil, fmt.Errorf("%s gave no figure: %q", name, out[max(len(out)-300, 0):])
		}
		// The tools do not say when their timing starts, so this takes their load for steady.
		f[cpuTime] = f[period] * float64(cpu+cpuOf(cmd)) / float64(elapsed)
		return f, nil
	}
	return &benchmark{name, func(*sourceTree) (f figures, err error) {
		for i := range attempts {
			if f, err = attempt(200 * time.Millisecond << i); err == nil {
				break
			}
		}
		return f, err
	}}
}
