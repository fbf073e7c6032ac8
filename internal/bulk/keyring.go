package bulk

import (
	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/wire"
)

// A keyring is the peer's keys that this side holds on one link, or has asked for.
type keyring struct {
	usableKeys map[codec.KeyName]*heldKey // the keys that new transfers may use
	heldKeys   int                        // how many keys are usable, or recalled and still in use
}

type heldKey struct {
	answer   codec.KeyMessage // only its name until it has come
	recalled bool             // it works until it is returned, which follows its last use
	users    []*transfer
	room     [1]*transfer // for users, since a key to an offer has only one
}

func (k *heldKey) answered() bool { return k.answer.Action != 0 }

// useLocked returns the key to a segment, which it asks for if need be; or nil if the ring is full of keys in use.
func (ch *channel) useLocked(name codec.KeyName, by *transfer) *heldKey {
	k := ch.usableKeys[name]
	if k == nil {
		if ch.heldKeys >= MaxKeys && !ch.evictLocked() {
			return nil
		}
		k = ch.addKeyLocked(name)
		ch.tellLocked(codec.KeyMessage{Action: codec.KeyAsk, KeyName: name})
	}
	k.users = append(k.users, by)
	return k
}

func (ch *channel) addKeyLocked(name codec.KeyName) *heldKey {
	if ch.usableKeys == nil {
		ch.usableKeys = make(map[codec.KeyName]*heldKey)
	}
	k := &heldKey{answer: codec.KeyMessage{KeyName: name}}
	k.users = k.room[:0]
	ch.usableKeys[name] = k
	ch.heldKeys++
	return k
}

// evictLocked returns any idle key, and reports whether there was one.
func (ch *channel) evictLocked() bool {
	for _, k := range ch.usableKeys {
		if k.answered() && len(k.users) == 0 {
			ch.retireLocked(k, false)
			return true
		}
	}
	return false
}

// doneLocked ends a use, after the completion of all its work requests. A segment of an offer is read once.
func (ch *channel) doneLocked(k *heldKey, by *transfer, whole bool) {
	last := len(k.users) - 1
	for i, t := range k.users {
		if t == by {
			k.users[i], k.users[last] = k.users[last], nil
			k.users = k.users[:last]
			break
		}
	}
	if k.answer.Action == codec.KeyGive && (k.recalled || isOffer(k.answer.Handle)) {
		ch.retireLocked(k, whole)
	} else if !k.answered() && isOffer(k.answer.Handle) {
		k.recalled = true // as soon as it comes
	}
}

// retireLocked keeps a key that has come from new transfers, and returns it if none is using it.
func (ch *channel) retireLocked(k *heldKey, whole bool) {
	k.recalled = true
	if ch.usableKeys[k.answer.KeyName] == k {
		delete(ch.usableKeys, k.answer.KeyName)
	}
	if len(k.users) == 0 {
		ch.heldKeys--
		ch.tellLocked(codec.KeyMessage{Action: codec.KeyReturn, ID: k.answer.ID, Used: whole})
	}
}

// takeAnswerLocked takes a key, a denial or a recall. Any may cross what this side has sent.
func (ch *channel) takeAnswerLocked(m *codec.KeyMessage) error {
	k := ch.usableKeys[m.KeyName]
	switch asked := k != nil && !k.answered(); {
	case m.Action == codec.KeyRecall:
		if k != nil && k.answered() && k.answer.ID == m.ID {
			ch.retireLocked(k, false)
		}
	case m.Action == codec.KeyDeny && m.Status == codec.ExportOK:
		return wire.Violation("it denies a key for no reason")
	case asked:
		k.answer = *m
		for _, t := range k.users {
			t.signal.Notify()
		}
		if m.Action == codec.KeyDeny {
			delete(ch.usableKeys, m.KeyName)
			ch.heldKeys--
		} else if k.recalled {
			ch.retireLocked(k, false)
		}
	case m.Action == codec.KeyDeny:
	case !ch.usable:
		ch.tellLocked(codec.KeyMessage{Action: codec.KeyReturn, ID: m.ID, Status: codec.ExportNoKey})
	case k == nil && isOffer(m.Handle) && ch.heldKeys < MaxKeys:
		ch.addKeyLocked(m.KeyName).answer = *m
	default:
		ch.tellLocked(codec.KeyMessage{Action: codec.KeyReturn, ID: m.ID})
	}
	return nil
}
