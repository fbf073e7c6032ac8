// The life and states of queue pairs. They stay in one table, so a pointer to a peer is always safe
// to follow; its state and its own peer say whether it is still the same QP.
#include "standin.h"

enum { MAX_QPS = 1 << 15 };

static pthread_mutex_t table_lock = PTHREAD_MUTEX_INITIALIZER;
static struct qp qps[MAX_QPS]; // by number, which is never 0
static atomic_uint highest_num;

struct qp *find_qp(uint32_t num)
{
	return &qps[num % MAX_QPS];
}

void each_qp(void (*visit)(struct qp *))
{
	for (uint32_t num = 1; num <= highest_num; num++)
		visit(&qps[num]);
}

static struct qp *claim_qp(void)
{
	static uint32_t last;
	struct qp *qp = NULL;

	pthread_mutex_lock(&table_lock);
	for (int tries = 0; tries < MAX_QPS && !qp; tries++) {
		last = last % (MAX_QPS - 1) + 1;
		if (qps[last].in_use)
			continue;
		qp = &qps[last];
		qp->in_use = true;
		qp->num = last;
		if (last > highest_num)
			highest_num = last;
	}
	pthread_mutex_unlock(&table_lock);
	return qp;
}

static void lock_qp(struct qp *qp)
{
	lock(&qp->send_lock);
	lock(&qp->recv_lock);
}

static void unlock_qp(struct qp *qp)
{
	unlock(&qp->recv_lock);
	unlock(&qp->send_lock);
}

static void count_uses(struct qp *qp, int change)
{
	count_objects(QP, change);
	count_pinned(qp_rings(qp->capacity), change);
	qp->pd->users += change;
	cq_use(qp->send_cq, change);
	cq_use(qp->recv_cq, change);
	if (qp->srq)
		qp->srq->users += change;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
	struct capacity capacity = {attr->cap__max_send_wr, attr->cap__max_recv_wr, attr->cap__max_inline_data};
	uint32_t deepest = profile.max_qp_wr;

	if (capacity.inline_bytes > profile.max_inline || capacity.sends > deepest || capacity.receives > deepest)
		return refuse(profile.limit_errno ?: errno);
	if (cgroup_refuses())
		return refuse(EAGAIN);
	if (profile.round_up)
		profile.round_up(&capacity);
	struct qp *qp = claim_qp();

	if (!qp)
		return refuse(ENOMEM);
	lock_qp(qp);
	qp->head.abi.qp.context = &pd->context->abi;
	qp->head.abi.qp.qp_num = qp->num;
	qp->head.context = pd->context;
	qp->pd = pd;
	qp->send_cq = (struct cq *)attr->send_cq;
	qp->recv_cq = (struct cq *)attr->recv_cq;
	qp->srq = attr->srq;
	qp->capacity = capacity;
	qp->access = 0;
	qp->reached_rts = false;
	qp->told_of_error = false;
	qp->waits_for_receives = false;
	qp->sends = (struct wq_counts){0};
	qp->recvs = (struct wq_counts){0};
	qp->waiting_end = &qp->waiting;
	receives_open(&qp->receives, capacity.receives);
	unlock_qp(qp);
	count_uses(qp, 1);
	attr->cap__max_send_wr = capacity.sends;
	attr->cap__max_recv_wr = capacity.receives;
	attr->cap__max_inline_data = capacity.inline_bytes;
	return &qp->head.abi.qp;
}

int ibv_destroy_qp(struct ibv_qp *abi)
{
	struct qp *qp = (struct qp *)abi;

	lock_qp(qp);
	qp->state = QP_RESET;
	qp->peer = NULL;
	discard_sends(qp);
	free(qp->receives.ring);
	unlock_qp(qp);
	end_iwarp_connection(qp);
	retry_stalled();
	cq_purge(qp->send_cq, qp->num);
	cq_purge(qp->recv_cq, qp->num);
	async_end(&qp->head);
	count_uses(qp, -1);
	pthread_mutex_lock(&table_lock);
	qp->in_use = false;
	pthread_mutex_unlock(&table_lock);
	return 0;
}

// qp_fail_locked runs under the receive lock, and leaves the sends for the caller to flush.
void qp_fail_locked(struct qp *qp)
{
	if (qp->state == IBV_QPS_ERR || qp->state == QP_RESET)
		return;
	qp->state = IBV_QPS_ERR;
	flush_receives(qp);
	if (qp->srq && profile.last_wqe)
		async_raise(&qp->head, IBV_EVENT_QP_LAST_WQE_REACHED);
}

void qp_fail(struct qp *qp)
{
	lock_qp(qp);
	qp_fail_locked(qp);
	flush_sends(qp);
	unlock_qp(qp);
}

// flushes_late_post says whether a request posted in the error state completes, and how.
bool flushes_late_post(const struct qp *qp, struct wq_counts *counts, enum notice *notice)
{
	bool flush_under_way = counts->retired < counts->last_failed;

	*notice = profile.late_posts == LATE_FLUSHED_SILENTLY ? SILENT : NOTIFY;
	if (profile.late_posts == LATE_FLUSHED_IF_TOLD && !qp->told_of_error && !flush_under_way)
		counts->stranded = true;
	return !counts->stranded;
}

// required_attributes is what a move to a state must give: core/verbs.c qp_state_table in Linux 6.12.
int required_attributes(enum ibv_qp_state state)
{
	switch (state) {
	case IBV_QPS_INIT:
		return IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
	case IBV_QPS_RTR:
		return IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
	case IBV_QPS_RTS:
		return IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC;
	default:
		return 0;
	}
}

static bool may_move(int from, int to, int mask)
{
	int required = required_attributes(to);

	// Only a connection makes an iWARP QP ready to send: hw/irdma/verbs.c irdma_modify_qp.
	if (profile.iwarp)
		return to <= IBV_QPS_RTR && from <= IBV_QPS_RTR;
	return to == from + 1 && to <= IBV_QPS_RTS && (mask & required) == required;
}

static int move_locked(struct qp *qp, const struct ibv_qp_attr *attr, int mask)
{
	if (!may_move(qp->state, attr->qp_state, mask) || attr->max_rd_atomic > profile.max_reads_out ||
	    attr->max_dest_rd_atomic > profile.max_reads_in)
		return EINVAL;
	if (mask & IBV_QP_ACCESS_FLAGS)
		qp->access = attr->qp_access_flags;
	if (mask & IBV_QP_DEST_QPN)
		qp->peer = find_qp(attr->dest_qp_num);
	if (mask & IBV_QP_MAX_DEST_RD_ATOMIC)
		qp->reads_in = attr->max_dest_rd_atomic;
	if (mask & IBV_QP_MAX_QP_RD_ATOMIC)
		qp->reads_out = attr->max_rd_atomic;
	qp->state = attr->qp_state;
	qp->reached_rts = qp->state == IBV_QPS_RTS;
	return 0;
}

int ibv_modify_qp(struct ibv_qp *abi, struct ibv_qp_attr *attr, int mask)
{
	struct qp *qp = (struct qp *)abi;
	int error = 0;

	if (!(mask & IBV_QP_STATE))
		return 0;
	lock_qp(qp);
	if (attr->qp_state == IBV_QPS_ERR) {
		qp->told_of_error = true;
		qp_fail_locked(qp);
		flush_sends(qp);
	} else {
		error = move_locked(qp, attr, mask);
	}
	unlock_qp(qp);
	if (attr->qp_state == IBV_QPS_ERR)
		end_iwarp_connection(qp);
	retry_stalled();
	return error;
}

void qp_set_patience(struct qp *qp, bool waits_for_receives)
{
	lock_qp(qp);
	qp->waits_for_receives = waits_for_receives;
	unlock_qp(qp);
}

// qp_start_iwarp makes a QP ready to send, unless it has failed.
bool qp_start_iwarp(struct qp *qp, struct qp *peer)
{
	lock_qp(qp);
	bool usable = qp->state == IBV_QPS_INIT || qp->state == IBV_QPS_RTR;

	if (usable) {
		qp->peer = peer;
		qp->reads_in = profile.max_reads_in;
		qp->reads_out = profile.max_reads_out;
		qp->reached_rts = true;
		qp->state = IBV_QPS_RTS;
	}
	unlock_qp(qp);
	return usable;
}
