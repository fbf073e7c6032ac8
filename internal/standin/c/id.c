// The connection manager's channels and ids.
#include "manager.h"

pthread_mutex_t manager = PTHREAD_MUTEX_INITIALIZER;

bool enter_manager(struct cm_channel *channel)
{
	pthread_mutex_lock(&manager);
	return may_write(&channel->opener);
}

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
	channel->opener = current_credentials();
	return &channel->abi;
}

struct event *new_cm_event(struct id *id, enum rdma_cm_event_type type, int status)
{
	struct event *event = new_object(EVENT, sizeof *event);

	event->cm = (struct rdma_cm_event){.id = &id->abi, .event = type, .status = status};
	return event;
}

void raise_cm_event(struct id *id, enum rdma_cm_event_type type, int status)
{
	events_put(&id->channel->events, &id->source, new_cm_event(id, type, status));
}

int rdma_get_cm_event(struct rdma_event_channel *abi, struct rdma_cm_event **out)
{
	struct cm_channel *channel = (struct cm_channel *)abi;
	struct event *event = may_write(&channel->opener) ? events_take(&channel->events) : refuse(EACCES);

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

struct id *new_id(struct cm_channel *channel)
{
	struct id *id = new_object(CM_ID, sizeof *id);

	id->channel = channel;
	id->next = channel->ids;
	id->previous = &channel->ids;
	if (id->next)
		id->next->previous = &id->next;
	channel->ids = id;
	return id;
}

int rdma_create_id(struct rdma_event_channel *abi, struct rdma_cm_id **out, void *user, enum rdma_port_space space)
{
	struct cm_channel *channel = (struct cm_channel *)abi;

	if (!enter_manager(channel))
		return leave_manager(EACCES);
	*out = &new_id(channel)->abi;
	return leave_manager(0);
}

// end_in_kernel destroys an id, except that it does not free its memory. It unlocks the manager.
static void end_in_kernel(struct id *id)
{
	*id->previous = id->next;
	if (id->next)
		id->next->previous = id->previous;
	release_port(id);
	abandon(id);
	leave_manager(0);
	for (struct event *unread = events_withdraw(&id->channel->events, &id->source); unread;) {
		struct event *next = unread->next;
		struct id *request = (struct id *)unread->cm.id;

		if (unread->cm.event == RDMA_CM_EVENT_CONNECT_REQUEST) {
			pthread_mutex_lock(&manager);
			end_in_kernel(request);
			free(request);
		}
		free_object(EVENT, unread);
		unread = next;
	}
	count_objects(CM_ID, -1);
}

int rdma_destroy_id(struct rdma_cm_id *abi)
{
	struct id *id = (struct id *)abi;

	if (!enter_manager(id->channel))
		return leave_manager(EACCES);
	end_in_kernel(id);
	free(id);
	return 0;
}

// Closing the file ends the ids that are left, whose memory the library keeps: core/ucma.c ucma_close.
void rdma_destroy_event_channel(struct rdma_event_channel *abi)
{
	struct cm_channel *channel = (struct cm_channel *)abi;

	pthread_mutex_lock(&manager);
	while (channel->ids) {
		struct id *oldest = channel->ids; // so that a listener goes before its unread requests

		while (oldest->next)
			oldest = oldest->next;
		end_in_kernel(oldest);
		pthread_mutex_lock(&manager);
	}
	leave_manager(0);
	events_close(&channel->events);
	free_object(CM_CHANNEL, channel);
}

int rdma_set_option(struct rdma_cm_id *abi, int level, int name, void *value, size_t size)
{
	struct id *id = (struct id *)abi;

	if (!enter_manager(id->channel))
		return leave_manager(EACCES);
	if (level == RDMA_OPTION_ID && name == RDMA_OPTION_ID_AFONLY)
		id->one_family = *(int *)value;
	return leave_manager(0);
}
