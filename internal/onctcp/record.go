package onctcp

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/goxprt/xprt/codec"
)

const (
	readBuffer = 8 << 10
	// leastGrowth is the least that a buffer grows by for bytes that are announced and have not come.
	leastGrowth = 1 << 20
)

var errOversize = errors.New("a record is over Config.MaxPayload")

// A recordReader reads one record after another, whatever their fragments. It refuses a record at the
// first mark that takes it over the limit.
type recordReader struct {
	in    *bufio.Reader
	limit int64

	size int64 // of the record, as far as its marks have come
	left int   // of the fragment
	last bool  // the fragment ends the record
}

func newRecordReader(r io.Reader, limit int64) recordReader {
	return recordReader{in: bufio.NewReaderSize(r, readBuffer), limit: limit, last: true}
}

// begin starts the next record. The last one has ended. It returns io.EOF at a clean end of the stream.
func (r *recordReader) begin() error {
	if _, err := r.in.Peek(1); err != nil {
		return err
	}
	r.size, r.last = 0, false
	return r.advance()
}

// ended reports whether all of the record has been read.
func (r *recordReader) ended() bool { return r.left == 0 && r.last }

// advance reads marks until it is in a fragment that has bytes, or the record has ended. After
// errOversize the record can still be read, at the reader's own risk, or skipped.
func (r *recordReader) advance() error {
	for r.left == 0 && !r.last {
		mark, err := r.in.Peek(codec.MarkSize)
		if err != nil {
			return cutShort(err)
		}
		r.left, r.last = codec.ParseMark([codec.MarkSize]byte(mark))
		_, _ = r.in.Discard(codec.MarkSize) // it is buffered
		r.size += int64(r.left)
	}
	if r.size > r.limit {
		return fmt.Errorf("%w: it has %d bytes or more, and %d are allowed", errOversize, r.size, r.limit)
	}
	return nil
}

// read reads at least a byte of a record that has not ended.
func (r *recordReader) read(p []byte) (int, error) {
	n, err := r.in.Read(p[:min(len(p), r.left)])
	r.left -= n
	if err != nil && n == 0 { // else it comes again
		return 0, cutShort(err)
	}
	return n, r.advance()
}

// appendUpTo appends to b until that has most bytes or the record ends. b grows with what has arrived,
// not with what a mark claims.
func (r *recordReader) appendUpTo(b []byte, most int) ([]byte, error) {
	for len(b) < most && !r.ended() {
		if len(b) == cap(b) {
			b = slices.Grow(b, min(most-len(b), r.left, max(leastGrowth, 3*len(b))))
		}
		n, err := r.read(b[len(b):min(cap(b), most)])
		b = b[:len(b)+n]
		if err != nil {
			return b, err
		}
	}
	return b, nil
}

// skip drops the rest of the record, whatever its size.
func (r *recordReader) skip() error {
	for !r.ended() {
		n, err := r.in.Discard(r.left)
		r.left -= n
		if err == nil {
			err = r.advance()
		}
		if err != nil && !errors.Is(err, errOversize) {
			return cutShort(err)
		}
	}
	return nil
}

func cutShort(err error) error {
	if errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	}
	return err
}
