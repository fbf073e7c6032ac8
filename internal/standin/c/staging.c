// Conditions that a test sets up. See staging.go.
#include "standin.h"

atomic_bool guid_is_unset;
static atomic_int refused_charges, lost_requests;

static bool take_one(atomic_int *left)
{
	int n = *left;

	while (n > 0 && !atomic_compare_exchange_weak(left, &n, n - 1))
		;
	return n > 0;
}

// At its limit an rdma cgroup answers EAGAIN: kernel/cgroup/rdma.c rdmacg_try_charge in Linux 6.12.
bool cgroup_refuses(void)
{
	return take_one(&refused_charges);
}

bool request_is_lost(void)
{
	return take_one(&lost_requests);
}

void standin_unset_guid(int unset)
{
	guid_is_unset = unset;
}

void standin_refuse_charges(int n)
{
	refused_charges = n;
}

void standin_lose_requests(int n)
{
	lost_requests = n;
}
