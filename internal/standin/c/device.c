// The one device, its contexts and their asynchronous events.
#include "standin.h"

static struct ibv_device device;
static struct ibv_context borrowed;
static pthread_once_t device_made = PTHREAD_ONCE_INIT;

static void make_device(void)
{
	strcpy(device.name, profile.device);
	if (profile.iwarp)
		device.transport_type = IBV_TRANSPORT_IWARP;
	borrowed = (struct ibv_context){
		.device = &device,
		.ops__poll_cq = poll_cq,
		.ops__req_notify_cq = arm_cq,
		.ops__post_send = post_send,
		.ops__post_recv = post_recv,
		.ops__post_srq_recv = post_srq_recv,
		.cmd_fd = -1,
		.async_fd = -1,
		.num_comp_vectors = COMPLETION_VECTORS,
	};
	if (profile.windows != WINDOWS_ABSENT) {
		borrowed.ops__alloc_mw = alloc_window;
		borrowed.ops__dealloc_mw = free_window;
	}
}

// manager_context returns the context that ids point to. It can be queried, and holds no objects.
struct ibv_context *manager_context(void)
{
	pthread_once(&device_made, make_device);
	return &borrowed;
}

struct ibv_device **ibv_get_device_list(int *count)
{
	struct ibv_device **list = new_object(DEVICE_LIST, 2 * sizeof *list);

	list[0] = manager_context()->device;
	if (count)
		*count = 1;
	return list;
}

void ibv_free_device_list(struct ibv_device **list)
{
	free_object(DEVICE_LIST, list);
}

int ibv_get_device_index(struct ibv_device *d)
{
	return 0;
}

unsigned long long ibv_get_device_guid(struct ibv_device *d)
{
	return guid_is_unset ? 0 : 1;
}

struct ibv_context *ibv_open_device(struct ibv_device *d)
{
	struct context *context = new_object(CONTEXT, sizeof *context);

	if (!events_open(&context->events)) {
		free_object(CONTEXT, context);
		return NULL;
	}
	context->abi = *manager_context();
	context->opener = current_credentials();
	context->abi.async_fd = context->events.fd;
	return &context->abi;
}

int ibv_close_device(struct ibv_context *abi)
{
	struct context *context = (struct context *)abi;

	events_close(&context->events);
	free_object(CONTEXT, context);
	return 0;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
	*attr = (struct ibv_device_attr){
		.vendor_id = profile.vendor,
		.max_qp_wr = profile.max_qp_wr,
		.max_cqe = profile.max_cqe,
		.max_qp_rd_atom = profile.max_reads_in,
		.max_qp_init_rd_atom = profile.max_reads_out,
		.max_srq = profile.max_srq_wr ? 1024 : 0,
		.max_srq_wr = profile.max_srq_wr,
	};
	return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *out)
{
	*(struct ibv_port_attr *)out = (struct ibv_port_attr){.max_msg_sz = profile.max_message};
	return port == 1 ? 0 : EINVAL;
}

// The port has one GID, of zeros, which is also that of every id.
int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid)
{
	memset(gid, 0, sizeof *gid);
	return index == 0 ? 0 : -1;
}

void async_raise(struct async_source *object, enum ibv_event_type type)
{
	struct event *event = new_object(EVENT, sizeof *event);

	event->async.element__qp = &object->abi.qp;
	event->async.event_type = type;
	events_put(&object->context->events, &object->source, event);
}

// async_end returns once no event names the object, which must raise no more.
void async_end(struct async_source *object)
{
	struct event *unread = events_withdraw(&object->context->events, &object->source);

	while (unread) {
		struct event *next = unread->next;

		free_object(EVENT, unread);
		unread = next;
	}
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *out)
{
	struct event *event = events_take(&((struct context *)context)->events);

	if (!event)
		return -1;
	*out = event->async;
	free_object(EVENT, event);
	return 0;
}

void ibv_ack_async_event(struct ibv_async_event *event)
{
	events_acknowledge(&((struct async_source *)event->element__qp)->source);
}
