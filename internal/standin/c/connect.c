// The handshake and the end of a connection. On RoCE the caller moves its QP between states, and the
// QP and the connection fail independently. On iWARP the driver moves it, and they fail together.
//
// hw/ and core/ are in drivers/infiniband of Linux 6.12.
#include "manager.h"

// InfiniBand's reasons for a rejection, and the sizes to which it pads private data.
enum { NO_LISTENER = 8, BY_CONSUMER = 28 };
enum { REQUEST_DATA = 56, REPLY_DATA = 196, REJECT_DATA = 148 };
enum { RETRY_FOR_EVER = 7 };

// carrying returns an event with what the peer offered, in the receiver's view.
static struct event *carrying(struct id *id, enum rdma_cm_event_type type, int status, const struct rdma_conn_param *offer, int padded)
{
	struct event *event = new_cm_event(id, type, status);
	struct rdma_conn_param *param = &event->cm.param__conn;

	*param = *offer;
	param->initiator_depth = offer->responder_resources;
	param->responder_resources = offer->initiator_depth;
	param->private_data = event->data;
	if (offer->private_data_len)
		memcpy(event->data, offer->private_data, offer->private_data_len);
	if (!profile.iwarp)
		param->private_data_len = padded;
	return event;
}

static void end_id(struct id *id)
{
	id->state = ID_ENDED;
	id->peer = NULL;
	if (id->qp)
		id->qp->id = NULL;
	id->qp = NULL;
}

// The kernel flushes before it tells of the close: hw/irdma/cm.c irdma_cm_disconn_true.
static void disconnect(struct id *id)
{
	struct id *ends[] = {id->peer, id};

	for (int i = 0; i < 2; i++) {
		if (ends[i]->qp)
			qp_fail(ends[i]->qp);
		end_id(ends[i]);
		raise_cm_event(ends[i], RDMA_CM_EVENT_DISCONNECTED, 0);
	}
}

// On iWARP a rejection is ECONNREFUSED, and a reset, as from a closed port, is ECONNRESET:
// hw/irdma/cm.c irdma_cm_event_handler, irdma_handle_rst_pkt and irdma_event_connect_error.
static void reject_peer(struct id *id, const void *data, uint8_t length)
{
	struct id *peer = id->peer;
	struct rdma_conn_param offer = {.private_data = data, .private_data_len = length};
	int status = profile.iwarp ? -ECONNREFUSED : BY_CONSUMER;
	// An iWARP listener learns that a request was withdrawn only when it accepts.
	bool told = !profile.iwarp || peer->state == ID_REQUEST_SENT;

	end_id(id);
	end_id(peer);
	if (told)
		events_put(&peer->channel->events, &peer->source, carrying(peer, RDMA_CM_EVENT_REJECTED, status, &offer, REJECT_DATA));
}

// abandon ends whatever the id has with a peer.
void abandon(struct id *id)
{
	if (id->state == ID_CONNECTED)
		disconnect(id);
	else if (id->peer)
		reject_peer(id, NULL, 0);
}

// end_iwarp_connection follows the failure or destruction of a QP.
void end_iwarp_connection(struct qp *qp)
{
	if (!profile.iwarp)
		return;
	pthread_mutex_lock(&manager);
	struct id *id = qp->id;

	if (id && id->state == ID_REQUEST_SENT)
		raise_cm_event(id, RDMA_CM_EVENT_REJECTED, -ECONNRESET);
	if (id)
		abandon(id);
	leave_manager(0);
}

// librdmacm/cma.c ucma_valid_param in rdma-core 56.0 holds the depths to the device's.
static bool valid_offer(const struct rdma_conn_param *offer, int most_data)
{
	return offer->private_data_len <= most_data && offer->responder_resources <= profile.max_reads_in &&
	       offer->initiator_depth <= profile.max_reads_out;
}

static void record_offer(struct id *id, const struct rdma_conn_param *offer)
{
	id->offer = *offer;
	id->offer.private_data = NULL;
	if (profile.iwarp) {
		id->qp = find_qp(offer->qp_num);
		id->qp->id = id;
	}
}

static void request(struct id *id, struct id *listener, const struct rdma_conn_param *offer)
{
	struct id *passive = new_id(listener->channel);
	struct event *event = carrying(passive, RDMA_CM_EVENT_CONNECT_REQUEST, 0, offer, REQUEST_DATA);

	attach_device(passive);
	passive->abi.route__addr__src_storage = id->abi.route__addr__dst_storage;
	passive->abi.route__addr__dst_storage = id->abi.route__addr__src_storage;
	passive->state = ID_REQUEST_RECEIVED;
	passive->peer = id;
	id->state = ID_REQUEST_SENT;
	id->peer = passive;
	record_offer(id, offer);
	// The request has the device's own limit as one depth, and lacks the other: hw/irdma/cm.c
	// irdma_negotiate_mpa_v2_ird_ord and irdma_send_cm_event, core/cma.c iw_conn_req_handler.
	if (profile.iwarp) {
		event->cm.param__conn.initiator_depth = profile.max_reads_in;
		event->cm.param__conn.responder_resources = 0;
	}
	event->cm.listen_id = &listener->abi;
	events_put(&listener->channel->events, &listener->source, event);
}

// RoCE matches a request by its port before its address. A miss at the second step looks like a listener's
// rejection without data: core/cm.c cm_match_req and cm_destroy_id, core/cma.c cma_find_listener.
static void refuse_for_nobody(struct id *id)
{
	int status = anyone_listens_at_port(&id->abi.route__addr__dst_storage) ? BY_CONSUMER : NO_LISTENER;
	struct rdma_conn_param nothing = {0};

	if (profile.iwarp)
		status = -ECONNRESET;
	end_id(id);
	events_put(&id->channel->events, &id->source, carrying(id, RDMA_CM_EVENT_REJECTED, status, &nothing, REJECT_DATA));
}

int rdma_connect(struct rdma_cm_id *abi, struct rdma_conn_param *offer)
{
	struct id *id = (struct id *)abi;

	if (!enter_manager(id->channel))
		return leave_manager(EACCES);
	if (id->state != ID_ROUTE_RESOLVED || !valid_offer(offer, REQUEST_DATA))
		return leave_manager(EINVAL);
	struct id *listener = find_listener(&abi->route__addr__dst_storage);

	if (request_is_lost())
		id->state = ID_REQUEST_SENT;
	else if (listener)
		request(id, listener, offer);
	else
		refuse_for_nobody(id);
	return leave_manager(0);
}

static void accept_roce(struct id *id, const struct rdma_conn_param *offer)
{
	struct id *dialer = id->peer;

	// Each side states how often the other must retry when it has no receive posted.
	qp_set_patience(find_qp(offer->qp_num), dialer->offer.rnr_retry_count == RETRY_FOR_EVER);
	qp_set_patience(find_qp(dialer->offer.qp_num), offer->rnr_retry_count == RETRY_FOR_EVER);
	id->state = ID_REPLY_SENT;
	dialer->state = ID_REPLY_RECEIVED;
	events_put(&dialer->channel->events, &dialer->source, carrying(dialer, RDMA_CM_EVENT_CONNECT_RESPONSE, 0, offer, REPLY_DATA));
}

static void accept_iwarp(struct id *id, const struct rdma_conn_param *offer)
{
	struct id *dialer = id->peer;
	struct event *event = carrying(dialer, RDMA_CM_EVENT_ESTABLISHED, 0, offer, REPLY_DATA);
	bool started = qp_start_iwarp(id->qp, dialer->qp) && qp_start_iwarp(dialer->qp, id->qp);

	// The dialer gets its own two depths back, exchanged: hw/irdma/cm.c irdma_get_cmevent_info,
	// core/cma.c cma_iw_handler.
	event->cm.param__conn.initiator_depth = dialer->offer.responder_resources;
	if (dialer->offer.initiator_depth < offer->responder_resources)
		event->cm.param__conn.responder_resources = dialer->offer.initiator_depth;
	else
		event->cm.param__conn.responder_resources = offer->responder_resources;
	id->state = ID_CONNECTED;
	dialer->state = ID_CONNECTED;
	raise_cm_event(id, RDMA_CM_EVENT_ESTABLISHED, 0);
	events_put(&dialer->channel->events, &dialer->source, event);
	if (!started)
		disconnect(id);
}

int rdma_accept(struct rdma_cm_id *abi, struct rdma_conn_param *offer)
{
	struct id *id = (struct id *)abi;

	if (!enter_manager(id->channel))
		return leave_manager(EACCES);
	if (profile.iwarp && id->state == ID_ENDED)
		return leave_manager(ECONNRESET); // hw/irdma/cm.c irdma_accept
	if (id->state != ID_REQUEST_RECEIVED || !valid_offer(offer, REPLY_DATA))
		return leave_manager(EINVAL);
	record_offer(id, offer);
	if (profile.iwarp)
		accept_iwarp(id, offer);
	else
		accept_roce(id, offer);
	leave_manager(0);
	retry_stalled();
	return 0;
}

int rdma_establish(struct rdma_cm_id *abi)
{
	struct id *id = (struct id *)abi;

	if (!enter_manager(id->channel))
		return leave_manager(EACCES);
	if (id->state != ID_REPLY_RECEIVED)
		return leave_manager(EINVAL);
	id->state = ID_CONNECTED;
	id->peer->state = ID_CONNECTED;
	raise_cm_event(id->peer, RDMA_CM_EVENT_ESTABLISHED, 0);
	return leave_manager(0);
}

int rdma_reject(struct rdma_cm_id *abi, const void *data, uint8_t length)
{
	struct id *id = (struct id *)abi;

	if (!enter_manager(id->channel))
		return leave_manager(EACCES);
	if (id->state != ID_REQUEST_RECEIVED || length > REJECT_DATA)
		return leave_manager(EINVAL);
	reject_peer(id, data, length);
	return leave_manager(0);
}

int rdma_disconnect(struct rdma_cm_id *abi)
{
	struct id *id = (struct id *)abi;

	if (!enter_manager(id->channel))
		return leave_manager(EACCES);
	if (id->state != ID_CONNECTED)
		return leave_manager(EINVAL);
	disconnect(id);
	return leave_manager(0);
}

// No confirmation is ever lost here, so there is nothing to make up for.
int rdma_notify(struct rdma_cm_id *abi, enum ibv_event_type event)
{
	return 0;
}

// core/iwcm.c iwcm_init_qp_init_attr and iwcm_init_qp_rts_attr
static int iwarp_attributes(struct ibv_qp_attr *attr)
{
	if (attr->qp_state == IBV_QPS_RTS)
		return 0;
	attr->qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
	return IBV_QP_STATE | IBV_QP_ACCESS_FLAGS;
}

static int roce_attributes(struct id *id, struct ibv_qp_attr *attr)
{
	int mask = IBV_QP_STATE | required_attributes(attr->qp_state);

	if (attr->qp_state == IBV_QPS_RTR)
		attr->dest_qp_num = id->peer->offer.qp_num;
	return mask;
}

int rdma_init_qp_attr(struct rdma_cm_id *abi, struct ibv_qp_attr *attr, int *mask)
{
	struct id *id = (struct id *)abi;

	if (!enter_manager(id->channel))
		return leave_manager(EACCES);
	if (!profile.iwarp && attr->qp_state != IBV_QPS_INIT && !id->peer)
		return leave_manager(EINVAL);
	*mask = profile.iwarp ? iwarp_attributes(attr) : roce_attributes(id, attr);
	return leave_manager(0);
}
