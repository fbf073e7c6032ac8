package onctcp

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"math"
	"runtime"
	"slices"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/require"
)

func fragment(last bool, size int, data string) []byte {
	mark := uint32(size)
	if last {
		mark |= 1 << 31
	}
	return append(binary.BigEndian.AppendUint32(nil, mark), data...)
}

// split is the reference decoder: all of the input is at hand.
func split(in []byte, limit int) (records []string, err error) {
	for len(in) > 0 {
		var record []byte
		for last := false; !last; {
			if len(in) < 4 {
				return records, io.ErrUnexpectedEOF
			}
			mark := binary.BigEndian.Uint32(in)
			size := int(mark & math.MaxInt32)
			if size > limit-len(record) {
				return records, errOversize
			}
			if len(in)-4 < size {
				return records, io.ErrUnexpectedEOF
			}
			record, in, last = append(record, in[4:][:size]...), in[4+size:], mark>>31 == 1
		}
		records = append(records, string(record))
	}
	return records, io.EOF
}

func readAll(in io.Reader, limit int) (records []string, err error) {
	r := newRecordReader(in, int64(limit))
	for {
		var record []byte
		if err = r.begin(); err == nil {
			record, err = r.appendUpTo(nil, math.MaxInt)
		}
		if err != nil {
			return records, err
		}
		records = append(records, string(record))
	}
}

func FuzzRecords(f *testing.F) {
	f.Add(slices.Concat(fragment(true, 0, ""), fragment(false, 2, "ab"), fragment(false, 0, ""), fragment(true, 1, "c")), uint16(3))
	f.Add(slices.Concat(fragment(false, 2, "ab"), fragment(true, 2, "cd")), uint16(3))
	f.Add(slices.Concat(fragment(false, 1, "a"), fragment(true, 0, ""), fragment(true, 9, "short")), uint16(99))
	f.Add(fragment(true, math.MaxInt32, ""), uint16(99))
	f.Fuzz(func(t *testing.T, in []byte, limit uint16) {
		want, end := split(in, int(limit))
		for _, r := range []io.Reader{bytes.NewReader(in), iotest.OneByteReader(bytes.NewReader(in)), iotest.DataErrReader(bytes.NewReader(in))} {
			got, err := readAll(r, int(limit))
			require.Equal(t, want, got)
			require.ErrorIs(t, err, end)
		}
	})
}

func TestMarksAloneAllocateLittle(t *testing.T) {
	allocated := func(size, limit int, want error) uint64 {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, err := readAll(bytes.NewReader(fragment(true, size, "")), limit)
		runtime.ReadMemStats(&after)
		require.True(t, errors.Is(err, want), err)
		return after.TotalAlloc - before.TotalAlloc
	}
	require.Less(t, allocated(math.MaxInt32, 1<<30, errOversize), uint64(leastGrowth/4))
	require.Less(t, allocated(1<<30, 1<<30, io.ErrUnexpectedEOF), uint64(4*leastGrowth))
}

func TestOversizedRecordCanBeSkipped(t *testing.T) {
	in := slices.Concat(fragment(false, 3, "abc"), fragment(true, 3, "def"), fragment(true, 2, "ok"))
	r := newRecordReader(bytes.NewReader(in), 2)
	require.ErrorIs(t, r.begin(), errOversize)
	require.NoError(t, r.skip())
	require.NoError(t, r.begin())
	record, err := r.appendUpTo(nil, 9)
	require.NoError(t, err)
	require.Equal(t, "ok", string(record))
}
