// Allocation, and the count of live objects that shows a leak.
#include "standin.h"

static const char *const kind_names[KINDS] = {
	[CONTEXT] = "context", [PD] = "PD", [REGION] = "region", [WINDOW] = "window",
	[COMP_CHANNEL] = "completion channel", [CQ] = "CQ", [SRQ] = "SRQ", [QP] = "QP", [EVENT] = "event",
	[CM_CHANNEL] = "event channel", [CM_ID] = "id", [DEVICE_LIST] = "device list",
};

static atomic_long live[KINDS];

void *zeroed(size_t size)
{
	void *p = aligned_alloc(64, (size + 63) / 64 * 64);

	if (!p)
		abort();
	return memset(p, 0, size);
}

void count_objects(enum kind kind, int change)
{
	live[kind] += change;
}

void *new_object(enum kind kind, size_t size)
{
	count_objects(kind, 1);
	return zeroed(size);
}

void free_object(enum kind kind, void *object)
{
	count_objects(kind, -1);
	free(object);
}

// standin_census returns the name of a kind and its count, or null past the last kind.
const char *standin_census(int kind, long *count)
{
	if (kind >= KINDS)
		return NULL;
	*count = live[kind];
	return kind_names[kind];
}
