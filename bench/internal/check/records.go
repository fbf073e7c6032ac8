// Package check makes traffic in which any loss, repetition or corruption shows.
package check

import (
	"encoding/binary"
	"hash/crc32"
	"sync"
)

// MinRecord is the size of a record's header: checksum, sender and sequence number.
const MinRecord = 16

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// Fill makes p the record with the given number from the given sender. Numbers start at 0.
func Fill(p []byte, sender uint32, seq uint64) {
	binary.LittleEndian.PutUint32(p[4:], sender)
	binary.LittleEndian.PutUint64(p[8:], seq)
	s := NewStream(uint64(sender)<<32 + seq)
	for body := p[MinRecord:]; len(body) > 0; {
		body = body[copy(body, s.Next(min(len(body), MaxChunk))):]
	}
	binary.LittleEndian.PutUint32(p, crc32.Checksum(p[4:], castagnoli))
}

// A Tally counts records.
type Tally struct {
	Good      uint64 `json:"good"`
	Lost      uint64 `json:"lost"`
	Repeated  uint64 `json:"repeated"`
	Corrupted uint64 `json:"corrupted"`
}

// Plus returns the sum of t and o.
func (t Tally) Plus(o Tally) Tally {
	return Tally{t.Good + o.Good, t.Lost + o.Lost, t.Repeated + o.Repeated, t.Corrupted + o.Corrupted}
}

// A Ledger checks the records of any number of senders. The zero value is ready, and safe for
// concurrent use.
type Ledger struct {
	mu    sync.Mutex
	next  map[uint32]uint64
	tally Tally
}

// See counts a record, and as lost those that it skips.
func (l *Ledger) See(p []byte) {
	intact := len(p) >= MinRecord && binary.LittleEndian.Uint32(p) == crc32.Checksum(p[4:], castagnoli)
	l.mu.Lock()
	defer l.mu.Unlock()
	if !intact {
		l.tally.Corrupted++
		return
	}
	sender, seq := binary.LittleEndian.Uint32(p[4:]), binary.LittleEndian.Uint64(p[8:])
	if seq < l.next[sender] {
		l.tally.Repeated++
		return
	}
	if l.next == nil {
		l.next = map[uint32]uint64{}
	}
	l.tally.Good++
	l.tally.Lost += seq - l.next[sender]
	l.next[sender] = seq + 1
}

// Tally returns the counts so far.
func (l *Ledger) Tally() Tally {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.tally
}
