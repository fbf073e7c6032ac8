package verbstest

import (
	"fmt"
	"hash/maphash"
	"slices"
	"unsafe"

	"github.com/goxprt/xprt/verbs"
)

// An extent is a range of addresses.
type extent struct{ lo, hi uintptr }

func extentOf(b []byte) extent {
	lo := uintptr(unsafe.Pointer(unsafe.SliceData(b)))
	return extent{lo, lo + uintptr(len(b))}
}

// A use is what the device does with a buffer.
type use uint8

const (
	useNone use = iota
	useRecv
	useSend
	useWrite
	useRead
)

func useOf(wr *verbs.SendWR) use {
	switch {
	case len(wr.Buf) == 0 || wr.Flags&verbs.SendInline != 0:
		return useNone
	case wr.Op == verbs.OpSend:
		return useSend
	case wr.Op == verbs.OpWrite:
		return useWrite
	case wr.Op == verbs.OpRead:
		return useRead
	}
	return useNone
}

// A span is a buffer that the device owns.
type span struct {
	extent
	id  uint64
	mr  *auditMR
	srq *auditSRQ // if posted to one
	use use
}

func (s span) String() string {
	return fmt.Sprintf("%s %#x", [...]string{"request", "receive", "Send", "Write", "Read"}[s.use], s.id)
}

// mayOverlap reports whether s, whose memory is buf, may overlap o. Overlapping Sends usually mean
// that a buffer was reused too soon, so they are allowed only for zeros that no device may write.
func (s span) mayOverlap(o span, buf []byte) bool {
	if s.use == useSend && o.use == useSend {
		return s.mr.access == 0 && !slices.ContainsFunc(buf, func(b byte) bool { return b != 0 })
	}
	return s.use == useWrite && o.use == useWrite
}

// spans lists the owned buffers that touch each chunk of the address space, so that a lookup
// costs the same however many connections there are.
type spans map[uintptr][]span

const chunkShift = 16

func (e extent) chunks() (first, last uintptr) { return e.lo >> chunkShift, (e.hi - 1) >> chunkShift }

func (m spans) add(s span) {
	for c, last := s.chunks(); c <= last; c++ {
		m[c] = append(m[c], s)
	}
}

func (m spans) remove(s span) {
	for c, last := s.chunks(); c <= last; c++ {
		list := m[c]
		i, n := slices.Index(list, s), len(list)-1
		list[i], list[n] = list[n], span{}
		m[c] = list[:n]
	}
}

// find returns a span that overlaps e and matches.
func (m spans) find(e extent, match func(span) bool) (span, bool) {
	for c, last := e.chunks(); c <= last; c++ {
		list := m[c]
		for i := range list {
			if s := &list[i]; s.lo < e.hi && e.lo < s.hi && match(*s) {
				return *s, true
			}
		}
	}
	return span{}, false
}

// trim frees the empty lists in e. Until then they are kept, so that posting does not allocate.
func (m spans) trim(e extent) {
	for c, last := e.chunks(); c <= last; c++ {
		if len(m[c]) == 0 {
			delete(m, c)
		}
	}
}

// A request is an outstanding work request.
type request struct {
	span
	buf      []byte
	sum      uint64 // a hash of buf, if the device only reads it
	signaled bool
	read     bool // it is an RDMA Read; kept when closing the QP clears span.use
}

// ownerLocked is spans.find, except that it retires and skips the SRQ receives that may have been
// lost.
func (a *Auditor) ownerLocked(e extent, match func(span) bool) (span, bool) {
	for {
		s, ok := a.owned.find(e, match)
		if !ok || s.srq == nil || !s.srq.retireIfLostLocked(s.id) {
			return s, ok
		}
	}
}

// recordPostLocked checks a posted buffer, and records that the device now owns it.
func (a *Auditor) recordPostLocked(pd *auditPD, s span, buf []byte, lkey uint32) request {
	a.stats.Posted++
	a.stats.Outstanding++
	if s.use == useNone {
		return request{span: s}
	}
	s.extent, s.mr = extentOf(buf), pd.regions[lkey]
	if len(buf) == 0 || s.mr == nil || s.lo < s.mr.extent.lo || s.hi > s.mr.extent.hi {
		a.violateLocked("the buffer of %v is not in an open region with key %#x", s, lkey)
		return request{span: span{id: s.id}}
	}
	if o, ok := a.ownerLocked(s.extent, func(o span) bool { return !s.mayOverlap(o, buf) }); ok {
		a.violateLocked("%v was posted while the device owns its buffer for %v", s, o)
	}
	a.owned.add(s)
	r := request{span: s}
	if s.use == useSend || s.use == useWrite {
		r.buf, r.sum = buf, maphash.Bytes(a.seed, buf)
	}
	return r
}

// retireLocked records that the device no longer owns the buffer, and checks that it was not changed
// meanwhile.
func (a *Auditor) retireLocked(r *request) {
	a.stats.Outstanding--
	if r.use == useNone {
		return
	}
	a.owned.remove(r.span)
	if r.buf != nil && !r.mr.gone && maphash.Bytes(a.seed, r.buf) != r.sum {
		a.violateLocked("the buffer of %v was changed while the device owned it", r.span)
	}
}
