package resume

import (
	"maps"
	"slices"
)

// A silence is the links of a destination that are silent on one path. A path fails for many sessions at once, and a test
// for each would keep them all waiting. So the first is tested, and the others wait a while for its verdict.
type silence struct {
	key    silenceKey
	heard  int                // how many of its links have spoken again
	links  map[*candidate]int // each with heard as it was then
	tested *candidate         // nil if it has gone, or another has spoken since it fell silent
}

// Sessions with the same silenceKey would make the same test.
type silenceKey struct {
	path     path
	spares   bool
	listener uint16 // its instance, since one address may lead to several
}

// noteSilent lists a link that has fallen silent, and reports whether another is being tested for it. The lock of
// c's session is held here and below.
func (d *destination) noteSilent(c *candidate, key silenceKey) (pathUnderTest bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	s := d.silences[key]
	if s == nil {
		s = &silence{key: key, links: make(map[*candidate]int)}
		d.silences[key] = s
	}
	c.silence, s.links[c] = s, s.heard
	if s.tested == nil {
		s.tested = c
	}
	return s.tested != c
}

// endSilence follows the next word on c, or its end. A word shows that the path has worked, so no earlier
// silence speaks for others.
func (d *destination) endSilence(c *candidate, heard bool) {
	s := c.silence
	if s == nil {
		return
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	c.silence = nil
	delete(s.links, c)
	s.heard += count(heard)
	if heard || s.tested == c {
		s.tested = nil
	}
	if len(s.links) == 0 {
		delete(d.silences, s.key)
	}
}

// silentBeside returns how many other links are silent on c's path.
func (d *destination) silentBeside(c *candidate) int {
	if c.silence == nil {
		return 0
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	return len(c.silence.links) - 1
}

// shareVerdict returns the links that are to leave c's path, now that c's test has found it at fault.
func (d *destination) shareVerdict(c *candidate) []*candidate {
	d.mu.Lock()
	defer d.mu.Unlock()
	if s := c.silence; s != nil && s.links[c] == s.heard {
		return slices.Collect(maps.Keys(s.links))
	}
	return nil
}
