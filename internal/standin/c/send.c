// Send queues. A request runs as it is posted, unless it or one before it must wait for the peer.
#include "standin.h"

struct waiting_send {
	struct waiting_send *next;
	uint64_t serial;
	struct ibv_send_wr wr;
	struct ibv_sge buffer;
	char inline_data[];
};

static atomic_int stalled_qps;

// mark_stalled runs under the send lock.
void mark_stalled(struct qp *qp, bool stalled)
{
	if (qp->stalled == stalled)
		return;
	qp->stalled = stalled;
	stalled_qps += stalled ? 1 : -1;
}

static void complete_send(struct qp *qp, uint64_t id, uint64_t serial, enum ibv_wc_status status, enum notice notice)
{
	if (status != IBV_WC_SUCCESS)
		qp->sends.last_failed = serial;
	cq_add(qp->send_cq, (struct completion){.id = id, .serial = serial, .counts = &qp->sends, .qp_num = qp->num, .status = status}, notice);
}

static void keep_waiting(struct qp *qp, const struct ibv_send_wr *wr, uint64_t serial)
{
	struct ibv_sge buffer = wr->num_sge ? *wr->sg_list : (struct ibv_sge){0};
	size_t inline_bytes = wr->send_flags & IBV_SEND_INLINE ? buffer.length : 0;
	struct waiting_send *send = zeroed(sizeof *send + inline_bytes);

	send->serial = serial;
	send->wr = *wr;
	send->wr.sg_list = &send->buffer;
	send->buffer = buffer;
	if (inline_bytes) {
		memcpy(send->inline_data, (void *)buffer.addr, inline_bytes);
		send->buffer.addr = (uintptr_t)send->inline_data;
	}
	*qp->waiting_end = send;
	qp->waiting_end = &send->next;
	mark_stalled(qp, true);
}

static void drop_oldest(struct qp *qp)
{
	struct waiting_send *send = qp->waiting;

	qp->waiting = send->next;
	free(send);
	if (!qp->waiting) {
		qp->waiting_end = &qp->waiting;
		mark_stalled(qp, false);
	}
}

// discard_sends and flush_sends run under the send lock.
void discard_sends(struct qp *qp)
{
	while (qp->waiting)
		drop_oldest(qp);
}

void flush_sends(struct qp *qp)
{
	while (qp->waiting) {
		complete_send(qp, qp->waiting->wr.wr_id, qp->waiting->serial, IBV_WC_WR_FLUSH_ERR, NOTIFY);
		drop_oldest(qp);
	}
}

// attempt reports whether the request is finished, with success or not.
static bool attempt(struct qp *qp, const struct ibv_send_wr *wr, uint64_t serial, bool *failed)
{
	struct outcome outcome = transfer(qp, wr);

	if (!outcome.finished)
		return false;
	if (outcome.status != IBV_WC_SUCCESS) {
		*failed = true;
		lock(&qp->recv_lock);
		complete_send(qp, wr->wr_id, serial, outcome.status, NOTIFY);
		qp_fail_locked(qp);
		unlock(&qp->recv_lock);
	} else if (wr->send_flags & IBV_SEND_SIGNALED) {
		complete_send(qp, wr->wr_id, serial, IBV_WC_SUCCESS, NOTIFY);
	}
	return true;
}

// spread_failure runs with no lock held, after one of the QP's requests has failed.
static void spread_failure(struct qp *qp)
{
	end_iwarp_connection(qp);
	retry_stalled();
}

static void retry_qp(struct qp *qp)
{
	bool failed = false;

	if (!qp->stalled)
		return;
	lock(&qp->send_lock);
	while (qp->waiting && qp->state == IBV_QPS_RTS && attempt(qp, &qp->waiting->wr, qp->waiting->serial, &failed))
		drop_oldest(qp);
	if (qp->state == IBV_QPS_ERR)
		flush_sends(qp);
	unlock(&qp->send_lock);
	if (failed)
		spread_failure(qp);
}

// retry_stalled must follow whatever may end a wait: a new receive, or a QP's change of state.
void retry_stalled(void)
{
	if (stalled_qps)
		each_qp(retry_qp);
}

static atomic_int fences;

int standin_fences(void)
{
	return fences;
}

static int check_send(const struct qp *qp, const struct ibv_send_wr *wr)
{
	if (qp->sends.posted - qp->sends.retired >= qp->capacity.sends || (profile.sends_need_rts && !qp->reached_rts))
		return ENOMEM;
	if (wr->send_flags & IBV_SEND_INLINE && wr->num_sge && wr->sg_list->length > qp->capacity.inline_bytes)
		return EINVAL;
	return 0;
}

static void post_one(struct qp *qp, const struct ibv_send_wr *wr, bool *failed)
{
	int state = qp->state;
	enum notice notice;

	if (wr->send_flags & IBV_SEND_FENCE)
		fences++;
	qp->sends.posted++;
	uint64_t serial = qp->sends.posted;

	if (state == IBV_QPS_ERR) {
		flush_sends(qp);
		// The rest of a chain was in the queue when one of its requests failed, so it is not late.
		if (*failed)
			complete_send(qp, wr->wr_id, serial, IBV_WC_WR_FLUSH_ERR, NOTIFY);
		else if (flushes_late_post(qp, &qp->sends, &notice))
			complete_send(qp, wr->wr_id, serial, IBV_WC_WR_FLUSH_ERR, notice);
	} else if (qp->waiting || state != IBV_QPS_RTS || !attempt(qp, wr, serial, failed)) {
		keep_waiting(qp, wr, serial);
	} else {
		mark_stalled(qp, false);
	}
}

int post_send(struct ibv_qp *abi, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	struct qp *qp = (struct qp *)abi;
	bool failed = false;
	int error = 0;

	if (profile.posts_by_write && !may_write(&qp->head.context->opener)) {
		*bad = wr;
		return EACCES;
	}
	lock(&qp->send_lock);
	for (; wr; wr = wr->next) {
		error = check_send(qp, wr);
		if (error)
			break;
		post_one(qp, wr, &failed);
	}
	unlock(&qp->send_lock);
	if (failed)
		spread_failure(qp);
	*bad = wr;
	return error;
}
