// The connection manager's channels and ids.
#include "manager.h"

struct cm_channel {
	struct rdma_event_channel abi;
	struct event_queue events;
};

pthread_mutex_t manager = PTHREAD_MUTEX_INITIALIZER;

int leave_manager(int error)
{
	pthread_mutex_unlock(&manager);
	if (!error)
		return 0;
	errno = error;
	return -1;
}

struct rdma_event_channel *rdma_create_event_channel(void)
{
	struct cm_channel *channel = new_object(CM_CHANNEL, sizeof *channel);

	if (!events_open(&channel->events)) {
		free_object(CM_CHANNEL, channel);
		return NULL;
	}
	channel->abi.fd = channel->events.fd;
	return &channel->abi;
}

void rdma_destroy_event_channel(struct rdma_event_channel *channel)
{
	events_close(&((struct cm_channel *)channel)->events);
	free_object(CM_CHANNEL, channel);
}

struct event *new_cm_event(struct id *id, enum rdma_cm_event_type type, int status)
{
	struct event *event = new_object(EVENT, sizeof *event);

	event->cm = (struct rdma_cm_event){.id = &id->abi, .event = type, .status = status};
	return event;
}

void raise_cm_event(struct id *id, enum rdma_cm_event_type type, int status)
{
	events_put(id->events, &id->source, new_cm_event(id, type, status));
}

int rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **out)
{
	struct event *event = events_take(&((struct cm_channel *)channel)->events);

	if (!event)
		return -1;
	*out = &event->cm;
	return 0;
}

int rdma_ack_cm_event(struct rdma_cm_event *abi)
{
	struct source *source = ((struct event *)abi)->source;

	free_object(EVENT, abi);
	events_acknowledge(source);
	return 0;
}

struct id *new_id(struct event_queue *events)
{
	struct id *id = new_object(CM_ID, sizeof *id);

	id->events = events;
	return id;
}

int rdma_create_id(struct rdma_event_channel *channel, struct rdma_cm_id **out, void *user, enum rdma_port_space space)
{
	*out = &new_id(&((struct cm_channel *)channel)->events)->abi;
	return 0;
}

int rdma_destroy_id(struct rdma_cm_id *abi)
{
	struct id *id = (struct id *)abi;

	pthread_mutex_lock(&manager);
	release_port(id);
	abandon(id);
	leave_manager(0);
	for (struct event *unread = events_withdraw(id->events, &id->source); unread;) {
		struct event *next = unread->next;

		if (unread->cm.event == RDMA_CM_EVENT_CONNECT_REQUEST)
			rdma_destroy_id(unread->cm.id);
		free_object(EVENT, unread);
		unread = next;
	}
	free_object(CM_ID, id);
	return 0;
}

int rdma_set_option(struct rdma_cm_id *abi, int level, int name, void *value, size_t size)
{
	pthread_mutex_lock(&manager);
	if (level == RDMA_OPTION_ID && name == RDMA_OPTION_ID_AFONLY)
		((struct id *)abi)->one_family = *(int *)value;
	return leave_manager(0);
}
