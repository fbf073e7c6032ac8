package wire

import (
	"math/bits"
	"sync"
	"unsafe"
)

const (
	// headroom is added to each size, so that a round payload and a few words fit together.
	headroom = 64
	// There are this many sizes between two powers of two.
	stepBits = 3
	steps    = 1 << stepBits
)

// freeBuffers holds the first byte of each free buffer, by size.
var freeBuffers [32 * steps]sync.Pool

func sizeClass(n int) (class, size int) {
	last := max(n-headroom, headroom) - 1
	shift := bits.Len(uint(last)) - stepBits - 1
	return shift*steps + last>>shift - steps, (last>>shift+1)<<shift + headroom
}

// BufferSize returns the memory that a buffer of n bytes takes.
func BufferSize(n int) int {
	if n == 0 {
		return 0
	}
	_, size := sizeClass(n)
	return size
}

// GetBuffer returns n bytes of the Go heap with any content. Its user may leave them to the collector.
func GetBuffer(n int) []byte {
	b, _ := getBuffer(n)
	return b
}

// Clone returns a copy of p in a buffer from GetBuffer.
func Clone(p []byte) []byte { return append(GetBuffer(len(p))[:0], p...) }

func getBuffer(n int) (b []byte, used bool) {
	if n == 0 {
		return nil, false
	}
	class, size := sizeClass(n)
	if first, ok := freeBuffers[class].Get().(*byte); ok {
		return unsafe.Slice(first, size)[:n], true
	}
	return make([]byte, n, size), false
}

// PutBuffer takes back what GetBuffer has returned, at any length. Nothing refers to it any more.
func PutBuffer(b []byte) {
	if cap(b) > 0 {
		class, _ := sizeClass(cap(b))
		freeBuffers[class].Put(unsafe.SliceData(b))
	}
}

// Within reports whether p, which is not empty, lies in outer.
func Within(p, outer []byte) bool {
	return address(p) >= address(outer) && address(p)+uintptr(len(p)) <= address(outer)+uintptr(len(outer))
}

// Overlap reports whether a and b share a byte.
func Overlap(a, b []byte) bool {
	return len(a) > 0 && len(b) > 0 && (Within(a[:1], b) || Within(b[:1], a))
}

func address(p []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(p))) }
