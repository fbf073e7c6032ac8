// The wire: carries out one send-queue request at once, on the poster's thread.
#include "standin.h"

enum { HEADER_BYTES = 256 }; // what is copied even where transfers are free

static void evict(uint64_t start, size_t length)
{
#ifdef __x86_64__
	for (size_t i = 0; i < length; i += 64)
		__asm__ volatile("clflushopt (%0)" : : "r"(start + i) : "memory");
	__asm__ volatile("mfence");
#endif
}

static void copy(uint64_t to, uint64_t from, size_t length)
{
	size_t copied = dma == DMA_COPY || length < HEADER_BYTES ? length : HEADER_BYTES;

	if (copied)
		memcpy((void *)to, (void *)from, copied);
	if (dma == DMA_COLD)
		evict(to + copied, length - copied);
}

static const struct outcome not_yet = {.finished = false};

static struct outcome done(enum ibv_wc_status status)
{
	return (struct outcome){.finished = true, .status = status};
}

static struct outcome break_peer(struct qp *peer, enum ibv_wc_status status)
{
	qp_fail_locked(peer);
	return done(status);
}

static struct outcome deliver(struct qp *qp, struct qp *peer, struct ibv_sge message)
{
	struct receive receive;

	// The QP is marked before it looks for a receive, so that whoever posts one later sees the mark.
	if (qp->waits_for_receives)
		mark_stalled(qp, true);
	if (!take_receive(peer, &receive)) {
		if (profile.iwarp) // iWARP has no RNR, and ends the connection
			return break_peer(peer, IBV_WC_WR_FLUSH_ERR);
		// A limited number of retries takes no time here.
		return qp->waits_for_receives ? not_yet : done(IBV_WC_RNR_RETRY_EXC_ERR);
	}
	if (message.length > receive.buffer.length) {
		complete_receive(peer, &receive, IBV_WC_LOC_LEN_ERR, 0, NOTIFY);
		return break_peer(peer, IBV_WC_REM_INV_REQ_ERR);
	}
	if (!key_allows(peer, receive.buffer, IBV_ACCESS_LOCAL_WRITE)) {
		complete_receive(peer, &receive, IBV_WC_LOC_PROT_ERR, 0, NOTIFY);
		return break_peer(peer, IBV_WC_REM_OP_ERR);
	}
	copy(receive.buffer.addr, message.addr, message.length);
	complete_receive(peer, &receive, IBV_WC_SUCCESS, message.length, NOTIFY);
	return done(IBV_WC_SUCCESS);
}

static struct outcome read_or_write(struct qp *qp, struct qp *peer, const struct ibv_send_wr *wr, struct ibv_sge local)
{
	struct ibv_sge remote = {wr->wr__rdma__remote_addr, local.length, wr->wr__rdma__rkey};
	bool read = wr->opcode == IBV_WR_RDMA_READ;
	unsigned access = read ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE;

	if (read && (!qp->reads_out || !peer->reads_in)) {
		async_raise(&peer->head, IBV_EVENT_QP_REQ_ERR);
		return break_peer(peer, IBV_WC_REM_INV_REQ_ERR);
	}
	if (!(peer->access & access) || !key_allows(peer, remote, access)) {
		async_raise(&peer->head, IBV_EVENT_QP_ACCESS_ERR);
		return break_peer(peer, IBV_WC_REM_ACCESS_ERR);
	}
	if (read)
		copy(local.addr, remote.addr, local.length);
	else
		copy(remote.addr, local.addr, local.length);
	return done(IBV_WC_SUCCESS);
}

static bool may_use_buffer(const struct qp *qp, const struct ibv_send_wr *wr, struct ibv_sge local)
{
	if (wr->opcode != IBV_WR_RDMA_READ)
		return wr->send_flags & IBV_SEND_INLINE || key_allows(qp, local, 0);
	// On iWARP the response is a remote write: see core/rw.c rdma_rw_init_one_mr in Linux 6.12.
	return key_allows(qp, local, IBV_ACCESS_LOCAL_WRITE | (profile.iwarp ? IBV_ACCESS_REMOTE_WRITE : 0));
}

// reach runs under the peer's receive lock.
static struct outcome reach(struct qp *qp, struct qp *peer, const struct ibv_send_wr *wr)
{
	struct ibv_sge local = wr->num_sge ? *wr->sg_list : (struct ibv_sge){0};
	int state = peer->state;

	if (!may_use_buffer(qp, wr, local))
		return done(IBV_WC_LOC_PROT_ERR);
	if (state == IBV_QPS_INIT) { // its handshake is not over
		mark_stalled(qp, true);
		return not_yet;
	}
	if (peer->peer != qp || state == IBV_QPS_ERR)
		return done(IBV_WC_RETRY_EXC_ERR);
	return wr->opcode == IBV_WR_SEND ? deliver(qp, peer, local) : read_or_write(qp, peer, wr, local);
}

// transfer runs under the send lock of a QP that is ready to send.
struct outcome transfer(struct qp *qp, const struct ibv_send_wr *wr)
{
	if (wr->opcode == IBV_WR_BIND_MW)
		return done(bind_window(qp, wr));
	if (wr->opcode == IBV_WR_LOCAL_INV)
		return done(invalidate_window(qp, wr->invalidate_rkey));
	lock(&qp->peer->recv_lock);
	keys_hold();
	struct outcome outcome = reach(qp, qp->peer, wr);

	keys_release();
	unlock(&qp->peer->recv_lock);
	return outcome;
}
