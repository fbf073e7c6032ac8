// What the files of the connection manager share.
#pragma once
#include "standin.h"

enum id_state {
	ID_IDLE,
	ID_LISTENING,
	ID_ADDRESS_RESOLVED,
	ID_ROUTE_RESOLVED,
	ID_REQUEST_SENT,
	ID_REQUEST_RECEIVED,
	ID_REPLY_SENT,
	ID_REPLY_RECEIVED,
	ID_CONNECTED,
	ID_ENDED,
};

struct cm_channel {
	struct rdma_event_channel abi;
	struct event_queue events;
	struct credentials opener;
	struct id *ids;
};

struct id {
	struct rdma_cm_id abi;
	struct cm_channel *channel;
	struct id *next, **previous; // in the channel
	struct source source;
	enum id_state state;

	bool one_family; // RDMA_OPTION_ID_AFONLY
	bool bound;
	struct id *next_on_port;

	struct id *peer;              // from the request until ID_ENDED
	struct rdma_conn_param offer; // this side's, without its data
	struct ibv_ece ece;           // likewise
	struct qp *qp;                // on iWARP, where the driver moves it
};

// manager guards every id. The functions below run under it.
extern pthread_mutex_t manager;

// enter_manager locks, and reports whether this thread may command the channel: core/ucma.c ucma_write.
bool enter_manager(struct cm_channel *channel);
// leave_manager unlocks, and turns an errno into the result of a librdmacm call.
int leave_manager(int error);

struct id *new_id(struct cm_channel *channel);
struct event *new_cm_event(struct id *id, enum rdma_cm_event_type type, int status);
void raise_cm_event(struct id *id, enum rdma_cm_event_type type, int status);

void attach_device(struct id *id);
void release_port(struct id *id);
struct id *find_listener(const struct sockaddr_storage *address);
bool anyone_listens_at_port(const struct sockaddr_storage *address);

void abandon(struct id *id);
