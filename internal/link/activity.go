package link

// Activity is what a protocol has done on a link. From that a dialer tells a path that works from
// one that only connects.
type Activity uint32

// Kinds of activity. Keepalives and credits are none of them.
const (
	Sent      Activity = 1 << iota // data or a call was posted
	Delivered                      // the peer has answered or acknowledged some of that, on this link
	Advanced                       // anything else has moved on: data arrived, or an earlier link's was acknowledged
)

// Note adds to the link's activity.
func (l *Link) Note(a Activity) {
	if Activity(l.activity.Load())&a != a {
		l.activity.Or(uint32(a))
	}
	if a == Sent && l.watch.idle.Load() {
		l.expect()
	}
}

// Activity returns all that has been noted.
func (l *Link) Activity() Activity { return Activity(l.activity.Load()) }
