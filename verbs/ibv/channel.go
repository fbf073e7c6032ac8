//go:build linux && cgo

package ibv

// #include "shim.h"
import "C"

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"os"
	"runtime"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/goxprt/xprt/verbs"
)

// A channel carries the connection manager's events for all ids, and lives as long as any id or
// protection domain, or until the process changes its credentials.
//
// Its reader handles an event before acknowledging it. Destroying an id waits for that, so the id of
// an event stays valid throughout, and its address cannot be reused by another id.
type channel struct {
	c       *C.struct_rdma_event_channel
	threads *openerThreads // threads with the credentials of the one that opened it
	events  *eventFile
	event   *C.struct_rdma_cm_event // the event that the reader has just fetched
	calls   sync.WaitGroup          // calls into the library in progress; added to under channels.mu, until ending is set
	done    chan struct{}           // closed when the reader has closed the channel

	// Guarded by channels.mu.
	users  int
	ending bool
	ids    map[*C.struct_rdma_cm_id]*cmID
}

var channels struct {
	mu      sync.Mutex
	current *channel
}

func holdChannel() (*channel, error) {
	channels.mu.Lock()
	defer channels.mu.Unlock()
	if channels.current == nil {
		ch, err := openChannel()
		if err != nil {
			return nil, err
		}
		channels.current = ch
	}
	channels.current.users++
	return channels.current, nil
}

func openChannel() (*channel, error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	c, errno := C.x_rdma_create_event_channel()
	if c == nil {
		if outOfResources(errno) {
			return nil, fmt.Errorf("open the RDMA connection manager: %w", errno)
		}
		return nil, whyUnusable(errno)
	}
	ch := &channel{c: c, done: make(chan struct{}), ids: map[*C.struct_rdma_cm_id]*cmID{}}
	event := new(*C.struct_rdma_cm_event)
	fetch := func() error {
		rc, errno := C.x_rdma_get_cm_event(c, event)
		ch.event = *event
		return cmErr(rc, errno)
	}
	var err error
	if ch.events, err = newEventFile(int(c.fd), func() error { return ch.call(fetch) }); err != nil {
		C.x_rdma_destroy_event_channel(c)
		return nil, err
	}
	// A change of credentials wakes the reader, so that it notices before a peer's request depends on
	// it.
	if ch.threads, err = startOpenerThreads(ch.events.interrupt); err != nil {
		ch.events.close()
		C.x_rdma_destroy_event_channel(c)
		return nil, fmt.Errorf("open the RDMA connection manager: %w", err)
	}
	go ch.read()
	return ch, nil
}

// call runs a function of librdmacm that sends the kernel a command. It tries the current thread
// first, which works unless the process has changed its credentials, and then one with the opener's.
// EACCES from both may mean that the channel is lost.
func (ch *channel) call(command func() error) error {
	channels.mu.Lock()
	if ch.ending {
		channels.mu.Unlock()
		return errChannelLost
	}
	ch.calls.Add(1)
	channels.mu.Unlock()
	defer ch.calls.Done()

	err := command()
	if !errors.Is(err, syscall.EACCES) {
		return err
	}
	if err = ch.threads.run(command); !errors.Is(err, syscall.EACCES) {
		credentialsChanged.Store(true)
	}
	return err
}

// isChannelLost reports whether a command that needs no privilege failed because the kernel no longer
// accepts any on this channel.
func isChannelLost(err error) bool {
	return errors.Is(err, syscall.EACCES) || errors.Is(err, errChannelLost)
}

func (ch *channel) release() {
	channels.mu.Lock()
	ch.users--
	last := ch.users == 0
	if last {
		ch.endLocked()
	}
	channels.mu.Unlock()
	if last {
		<-ch.done
	}
}

// abandon ends a lost channel, and returns once it is closed and the ports of its ids are free.
func (ch *channel) abandon() {
	channels.mu.Lock()
	ch.endLocked()
	channels.mu.Unlock()
	<-ch.done
}

// endLocked refuses further calls, which ends the reader. The next id gets a new channel.
func (ch *channel) endLocked() {
	if !ch.ending {
		ch.ending, channels.current = true, nil
		ch.events.interrupt()
	}
}

func (ch *channel) read() {
	defer close(ch.done)
	defer ch.close()
	for {
		switch err := ch.events.next(); {
		case err == nil:
			ch.dispatch(ch.event)
		case errors.Is(err, os.ErrDeadlineExceeded):
			ch.events.resume()
		case isChannelLost(err), !errors.As(err, new(syscall.Errno)):
			return
		default:
			// The library is short of memory. The event is still queued.
			time.Sleep(10 * time.Millisecond)
		}
	}
}

// close closes the channel, which ends its remaining ids in the kernel, and tells those ids. The
// library's memory for them is leaked, since it frees an id only after a successful command.
func (ch *channel) close() {
	channels.mu.Lock()
	ch.endLocked()
	if ch.users > 0 {
		credentialsChanged.Store(true)
	}
	channels.mu.Unlock()
	ch.calls.Wait()
	ch.threads.close()
	ch.events.close()
	C.x_rdma_destroy_event_channel(ch.c)

	channels.mu.Lock()
	orphans := slices.Collect(maps.Values(ch.ids))
	channels.mu.Unlock()
	for _, id := range orphans {
		id.deliver(&cmEvent{kind: eventChannelLost})
	}
}

// eventChannelLost is the kind of an id's last event, if its channel ends before it.
const eventChannelLost = math.MaxUint32

// A cmEvent is a copy of an event of the connection manager.
type cmEvent struct {
	kind    uint32
	status  int // a negative errno, or InfiniBand's positive reason for a rejection
	params  verbs.ConnParams
	request *C.struct_rdma_cm_id // the new id of a connection request
}

// dispatch hands an event to its id and acknowledges it. It rejects a connection request that nobody
// took over.
func (ch *channel) dispatch(c *C.struct_rdma_cm_event) {
	ev, target := cmEvent{kind: c.event, status: int(c.status), params: copyParams(&c.param__conn)}, c.id
	if ev.kind == C.RDMA_CM_EVENT_CONNECT_REQUEST {
		ev.request, target = c.id, c.listen_id
	}
	channels.mu.Lock()
	id := ch.ids[target]
	channels.mu.Unlock()
	if id != nil {
		id.deliver(&ev)
	}
	C.x_rdma_ack_cm_event(c)
	if ev.request != nil {
		request := cmID{c: ev.request, ch: ch}
		_ = request.reject(nil)
		_ = request.free()
	}
}

func copyParams(p *C.struct_rdma_conn_param) verbs.ConnParams {
	params := verbs.ConnParams{
		InitiatorDepth: uint8(p.initiator_depth),
		ResponderDepth: uint8(p.responder_resources),
		Retries:        uint8(p.retry_count),
		RNRRetries:     uint8(p.rnr_retry_count),
	}
	if p.private_data != nil {
		params.Data = C.GoBytes(p.private_data, C.int(p.private_data_len))
	}
	return params
}
