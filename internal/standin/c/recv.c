// Receive queues, private and shared.
#include "standin.h"

void receives_open(struct receives *receives, uint32_t depth)
{
	uint32_t size = power_of_two(depth);

	*receives = (struct receives){.ring = zeroed(size * sizeof *receives->ring), .mask = size - 1};
}

static struct receive receive_of(const struct ibv_recv_wr *wr, uint64_t serial)
{
	return (struct receive){.id = wr->wr_id, .serial = serial, .buffer = *wr->sg_list};
}

static void push_receive(struct receives *receives, struct receive receive)
{
	receives->ring[receives->head++ & receives->mask] = receive;
}

static bool pop_receive(struct receives *receives, struct receive *out)
{
	if (receives->tail == receives->head)
		return false;
	*out = receives->ring[receives->tail++ & receives->mask];
	return true;
}

// take_receive, complete_receive and flush_receives run under the QP's receive lock.
bool take_receive(struct qp *qp, struct receive *out)
{
	if (!qp->srq)
		return pop_receive(&qp->receives, out);
	lock(&qp->srq->lock);
	bool found = pop_receive(&qp->srq->receives, out);

	unlock(&qp->srq->lock);
	return found;
}

void complete_receive(struct qp *qp, const struct receive *receive, enum ibv_wc_status status, uint32_t length, enum notice notice)
{
	struct completion completion = {
		.id = receive->id, .serial = receive->serial, .counts = qp->srq ? NULL : &qp->recvs,
		.qp_num = qp->num, .length = length, .status = status,
	};

	if (status != IBV_WC_SUCCESS)
		qp->recvs.last_failed = receive->serial;
	cq_add(qp->recv_cq, completion, notice);
}

void flush_receives(struct qp *qp)
{
	struct receive receive;

	while (pop_receive(&qp->receives, &receive))
		complete_receive(qp, &receive, IBV_WC_WR_FLUSH_ERR, 0, NOTIFY);
}

int post_recv(struct ibv_qp *abi, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	struct qp *qp = (struct qp *)abi;
	enum notice notice;

	lock(&qp->recv_lock);
	for (; wr && qp->recvs.posted - qp->recvs.retired < qp->capacity.receives; wr = wr->next) {
		qp->recvs.posted++;
		struct receive receive = receive_of(wr, qp->recvs.posted);

		if (qp->state != IBV_QPS_ERR)
			push_receive(&qp->receives, receive);
		else if (flushes_late_post(qp, &qp->recvs, &notice))
			complete_receive(qp, &receive, IBV_WC_WR_FLUSH_ERR, 0, notice);
	}
	unlock(&qp->recv_lock);
	retry_stalled();
	*bad = wr;
	return wr ? ENOMEM : 0;
}

int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	lock(&srq->lock);
	for (; wr && srq->receives.head - srq->receives.tail < srq->depth; wr = wr->next)
		push_receive(&srq->receives, receive_of(wr, 0));
	unlock(&srq->lock);
	retry_stalled();
	*bad = wr;
	return wr ? ENOMEM : 0;
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *attr)
{
	if (!profile.max_srq_wr)
		return refuse(EOPNOTSUPP);
	if (attr->attr__max_wr > (uint32_t)(profile.max_srq_wr - profile.srq_shortfall))
		return refuse(EINVAL);
	struct ibv_srq *srq = new_object(SRQ, sizeof *srq);

	srq->pd = pd;
	srq->depth = attr->attr__max_wr;
	receives_open(&srq->receives, srq->depth);
	pd->users++;
	count_pinned(srq_ring(srq->depth), 1);
	return srq;
}

int ibv_destroy_srq(struct ibv_srq *srq)
{
	if (srq->users)
		return EBUSY;
	srq->pd->users--;
	count_pinned(srq_ring(srq->depth), -1);
	free(srq->receives.ring);
	free_object(SRQ, srq);
	return 0;
}
