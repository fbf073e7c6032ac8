// Addresses, ports and routes. The device has every address, and no socket is ever opened.
#include <netinet/in.h>

#include "manager.h"

enum { FIRST_FREE_PORT = 32768, FREE_PORTS = 28000 };

static struct id *port_holders[1 << 16];

// Both families keep the port in the same place.
static uint16_t port_of(const struct sockaddr_storage *address)
{
	return ntohs(((const struct sockaddr_in *)address)->sin_port);
}

static void set_port(struct sockaddr_storage *address, uint16_t port)
{
	((struct sockaddr_in *)address)->sin_port = htons(port);
}

static bool same_host(const struct sockaddr_storage *a, const struct sockaddr_storage *b)
{
	if (a->ss_family != b->ss_family)
		return false;
	if (a->ss_family == AF_INET)
		return ((const struct sockaddr_in *)a)->sin_addr.s_addr == ((const struct sockaddr_in *)b)->sin_addr.s_addr;
	return IN6_ARE_ADDR_EQUAL(&((const struct sockaddr_in6 *)a)->sin6_addr, &((const struct sockaddr_in6 *)b)->sin6_addr);
}

static bool is_wildcard(const struct sockaddr_storage *address)
{
	return same_host(address, &(struct sockaddr_storage){.ss_family = address->ss_family});
}

static struct sockaddr_storage stored(const struct sockaddr *address)
{
	struct sockaddr_storage copy = {0};

	memcpy(&copy, address, address->sa_family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6));
	return copy;
}

static struct sockaddr_storage *local_of(struct id *id)
{
	return &id->abi.route__addr__src_storage;
}

// librdmacm/cma.c ucma_query_addr takes a GUID of 0 to mean that there is no device.
void attach_device(struct id *id)
{
	if (guid_is_unset)
		return;
	id->abi.verbs = manager_context();
	id->abi.port_num = 1;
}

// clash returns the errno for sharing a port with its holders: core/cma.c cma_check_port in Linux 6.12.
static int clash(struct id *id, const struct sockaddr_storage *address)
{
	for (struct id *holder = port_holders[port_of(address)]; holder; holder = holder->next_on_port) {
		const struct sockaddr_storage *held = local_of(holder);

		if (id->one_family && holder->one_family && address->ss_family != held->ss_family)
			continue;
		if (is_wildcard(address) || is_wildcard(held))
			return EADDRNOTAVAIL;
		if (same_host(address, held))
			return EADDRINUSE;
	}
	return 0;
}

static uint16_t free_port(void)
{
	static unsigned turn;

	for (int tries = 0; tries < FREE_PORTS; tries++) {
		uint16_t port = FIRST_FREE_PORT + turn++ % FREE_PORTS;

		if (!port_holders[port])
			return port;
	}
	return 0;
}

static int bind_id(struct id *id, struct sockaddr_storage address)
{
	if (id->bound)
		return EINVAL;
	if (address.ss_family == AF_INET)
		id->one_family = true;
	if (!port_of(&address))
		set_port(&address, free_port());
	int error = port_of(&address) ? clash(id, &address) : EADDRNOTAVAIL;

	if (error)
		return error;
	*local_of(id) = address;
	id->bound = true;
	id->next_on_port = port_holders[port_of(&address)];
	port_holders[port_of(&address)] = id;
	if (!is_wildcard(&address))
		attach_device(id);
	return 0;
}

void release_port(struct id *id)
{
	struct id **place = &port_holders[port_of(local_of(id))];

	if (!id->bound)
		return;
	while (*place != id)
		place = &(*place)->next_on_port;
	*place = id->next_on_port;
}

struct id *find_listener(const struct sockaddr_storage *address)
{
	for (struct id *id = port_holders[port_of(address)]; id; id = id->next_on_port) {
		const struct sockaddr_storage *local = local_of(id);
		// On iWARP a wildcard serves only its own family: hw/irdma/cm.c irdma_find_listener in Linux 6.12.
		bool family_fits = local->ss_family == address->ss_family || (!id->one_family && !profile.iwarp);

		if (id->state == ID_LISTENING && (same_host(local, address) || (is_wildcard(local) && family_fits)))
			return id;
	}
	return NULL;
}

bool anyone_listens_at_port(const struct sockaddr_storage *address)
{
	for (struct id *id = port_holders[port_of(address)]; id; id = id->next_on_port)
		if (id->state == ID_LISTENING)
			return true;
	return false;
}

int rdma_bind_addr(struct rdma_cm_id *abi, struct sockaddr *address)
{
	struct id *id = (struct id *)abi;

	if (!enter_manager(id->channel))
		return leave_manager(EACCES);
	return leave_manager(bind_id(id, stored(address)));
}

int rdma_listen(struct rdma_cm_id *abi, int backlog)
{
	struct id *id = (struct id *)abi;

	if (!enter_manager(id->channel))
		return leave_manager(EACCES);
	if (!id->bound || id->state != ID_IDLE)
		return leave_manager(EINVAL);
	id->state = ID_LISTENING;
	return leave_manager(0);
}

int rdma_resolve_addr(struct rdma_cm_id *abi, struct sockaddr *source, struct sockaddr *destination, int millis)
{
	struct id *id = (struct id *)abi;
	struct sockaddr_storage local = stored(source ?: destination);

	set_port(&local, 0);
	if (!enter_manager(id->channel))
		return leave_manager(EACCES);
	if (id->state != ID_IDLE)
		return leave_manager(EINVAL);
	int error = id->bound ? 0 : bind_id(id, local);

	if (error)
		return leave_manager(error);
	attach_device(id);
	if (!abi->verbs)
		abort(); // ucma_process_addr_resolved follows the null pointer in rdma-core 44.0
	abi->route__addr__dst_storage = stored(destination);
	id->state = ID_ADDRESS_RESOLVED;
	raise_cm_event(id, RDMA_CM_EVENT_ADDR_RESOLVED, 0);
	return leave_manager(0);
}

int rdma_resolve_route(struct rdma_cm_id *abi, int millis)
{
	struct id *id = (struct id *)abi;

	if (!enter_manager(id->channel))
		return leave_manager(EACCES);
	if (id->state != ID_ADDRESS_RESOLVED)
		return leave_manager(EINVAL);
	id->state = ID_ROUTE_RESOLVED;
	raise_cm_event(id, RDMA_CM_EVENT_ROUTE_RESOLVED, 0);
	return leave_manager(0);
}
