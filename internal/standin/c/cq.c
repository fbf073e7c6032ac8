// Completion queues. As on an adapter, the poller watches the next entry and not a shared index.
#include <sys/eventfd.h>
#include <unistd.h>

#include "standin.h"

enum { PURGED = 0 }; // in place of a QP's number

struct entry {
	OWN_LINE struct completion completion;
	_Atomic uint64_t turn; // one more than the entry's position, once it is written
};

// verbs/ibv gives each CQ a channel of its own.
struct comp_channel {
	struct ibv_comp_channel abi;
	struct cq *cq;
};

struct cq {
	struct async_source head;
	struct comp_channel *channel;
	struct entry *ring;
	uint64_t mask;
	uint64_t size; // exactly what was asked for, which is all that a caller may count on
	int vector;
	atomic_int users;
	atomic_bool overrun;

	OWN_LINE spinlock add_lock;
	bool armed;
	uint64_t added;
	uint64_t polled_at_least; // a cached count, so that most additions need not read the poller's cache line

	OWN_LINE spinlock poll_lock;
	_Atomic uint64_t polled;
};

static atomic_int cqs_on[COMPLETION_VECTORS];

// standin_cqs_on returns the number of CQs on a completion vector, or -1 past the last vector.
int standin_cqs_on(int vector)
{
	return vector < COMPLETION_VECTORS ? cqs_on[vector] : -1;
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
	int fd = eventfd(0, EFD_SEMAPHORE | EFD_CLOEXEC);

	if (fd < 0)
		return NULL;
	struct comp_channel *channel = new_object(COMP_CHANNEL, sizeof *channel);

	channel->abi.fd = fd;
	return &channel->abi;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
	if (((struct comp_channel *)channel)->cq)
		return EBUSY;
	close(channel->fd);
	free_object(COMP_CHANNEL, channel);
	return 0;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int size, void *user, struct ibv_comp_channel *channel, int vector)
{
	if (size < 1 || size > profile.max_cqe || !channel || vector < 0 || vector >= COMPLETION_VECTORS)
		return refuse(EINVAL);
	struct cq *cq = new_object(CQ, sizeof *cq);

	cq->head.abi.cq.context = context;
	cq->head.context = (struct context *)context;
	cq->size = size;
	cq->vector = vector;
	cqs_on[vector]++;
	count_pinned(cq_ring(size), 1);
	cq->mask = power_of_two(size) - 1;
	cq->ring = zeroed((cq->mask + 1) * sizeof *cq->ring);
	cq->channel = (struct comp_channel *)channel;
	cq->channel->cq = cq;
	return &cq->head.abi.cq;
}

int ibv_destroy_cq(struct ibv_cq *abi)
{
	struct cq *cq = (struct cq *)abi;

	if (cq->users)
		return EBUSY;
	async_end(&cq->head);
	cq->channel->cq = NULL;
	cqs_on[cq->vector]--;
	count_pinned(cq_ring(cq->size), -1);
	free(cq->ring);
	free_object(CQ, cq);
	return 0;
}

void cq_use(struct cq *cq, int change)
{
	cq->users += change;
}

static bool cq_has_room(struct cq *cq)
{
	if (cq->added - cq->polled_at_least == cq->size)
		cq->polled_at_least = cq->polled;
	return cq->added - cq->polled_at_least < cq->size;
}

void cq_add(struct cq *cq, struct completion completion, enum notice notice)
{
	lock(&cq->add_lock);
	if (cq_has_room(cq)) {
		struct entry *entry = &cq->ring[cq->added & cq->mask];

		entry->completion = completion;
		cq->added++;
		atomic_store_explicit(&entry->turn, cq->added, memory_order_release);
	} else if (!atomic_exchange(&cq->overrun, true)) {
		async_raise(&cq->head, IBV_EVENT_CQ_ERR);
	}
	bool wake = cq->armed && notice == NOTIFY;

	if (wake)
		cq->armed = false;
	unlock(&cq->add_lock);
	if (wake)
		eventfd_write(cq->channel->abi.fd, 1);
}

// written returns the entry at a position, or null if it is not there yet.
static struct entry *written(struct cq *cq, uint64_t position)
{
	struct entry *entry = &cq->ring[position & cq->mask];

	return atomic_load_explicit(&entry->turn, memory_order_acquire) == position + 1 ? entry : NULL;
}

// cq_purge drops a destroyed QP's completions. In rdma-core 56.0 all three drivers do: see
// mlx5_destroy_qp, bnxt_re_destroy_qp and irdma_udestroy_qp.
void cq_purge(struct cq *cq, uint32_t qp_num)
{
	lock(&cq->poll_lock);
	for (uint64_t position = cq->polled; written(cq, position); position++) {
		struct completion *c = &written(cq, position)->completion;

		if (c->qp_num == qp_num)
			c->qp_num = PURGED;
	}
	unlock(&cq->poll_lock);
}

int poll_cq(struct ibv_cq *abi, int room, struct ibv_wc *out)
{
	struct cq *cq = (struct cq *)abi;
	int n = 0;

	if (cq->overrun)
		return -1;
	if (!written(cq, cq->polled))
		return 0;
	lock(&cq->poll_lock);
	uint64_t position = cq->polled;

	for (; n < room && written(cq, position); position++) {
		const struct completion *c = &cq->ring[position & cq->mask].completion;

		if (c->qp_num == PURGED)
			continue;
		if (c->counts)
			atomic_store_explicit(&c->counts->retired, c->serial, memory_order_release);
		out[n++] = (struct ibv_wc){.wr_id = c->id, .status = c->status, .byte_len = c->length, .qp_num = c->qp_num};
	}
	atomic_store_explicit(&cq->polled, position, memory_order_release);
	unlock(&cq->poll_lock);
	return n;
}

int arm_cq(struct ibv_cq *abi, int solicited_only)
{
	struct cq *cq = (struct cq *)abi;

	lock(&cq->add_lock);
	cq->armed = true;
	unlock(&cq->add_lock);
	return 0;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **user)
{
	eventfd_t one;

	*cq = (struct ibv_cq *)((struct comp_channel *)channel)->cq;
	*user = NULL;
	return eventfd_read(channel->fd, &one);
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count)
{
}
