// Queues of events behind a descriptor, for the device and for the connection manager.
#include <sys/eventfd.h>
#include <unistd.h>

#include "standin.h"

static pthread_mutex_t events_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t acknowledged = PTHREAD_COND_INITIALIZER;

bool events_open(struct event_queue *queue)
{
	queue->fd = eventfd(0, EFD_SEMAPHORE | EFD_CLOEXEC);
	queue->end = &queue->first;
	return queue->fd >= 0;
}

void events_close(struct event_queue *queue)
{
	close(queue->fd);
}

void events_put(struct event_queue *queue, struct source *source, struct event *event)
{
	event->source = source;
	pthread_mutex_lock(&events_lock);
	*queue->end = event;
	queue->end = &event->next;
	eventfd_write(queue->fd, 1);
	pthread_mutex_unlock(&events_lock);
}

static struct event *unlink_event(struct event_queue *queue, struct event **place)
{
	struct event *event = *place;
	eventfd_t one;

	*place = event->next;
	if (!*place)
		queue->end = place;
	eventfd_read(queue->fd, &one);
	return event;
}

// events_take never blocks, because verbs/ibv makes every descriptor non-blocking.
struct event *events_take(struct event_queue *queue)
{
	struct event *event = NULL;

	pthread_mutex_lock(&events_lock);
	if (queue->first) {
		event = unlink_event(queue, &queue->first);
		event->source->unacknowledged++;
	}
	pthread_mutex_unlock(&events_lock);
	return event ?: refuse(EAGAIN);
}

void events_acknowledge(struct source *source)
{
	pthread_mutex_lock(&events_lock);
	source->unacknowledged--;
	pthread_cond_broadcast(&acknowledged);
	pthread_mutex_unlock(&events_lock);
}

// events_withdraw returns the list of a source's unread events, once those that were read have been
// acknowledged. As with the real libraries, a missing acknowledgement blocks it for ever.
struct event *events_withdraw(struct event_queue *queue, struct source *source)
{
	struct event *unread = NULL;

	pthread_mutex_lock(&events_lock);
	for (struct event **place = &queue->first; *place;) {
		if ((*place)->source != source) {
			place = &(*place)->next;
			continue;
		}
		struct event *event = unlink_event(queue, place);

		event->next = unread;
		unread = event;
	}
	while (source->unacknowledged)
		pthread_cond_wait(&acknowledged, &events_lock);
	pthread_mutex_unlock(&events_lock);
	return unread;
}
