// Protection domains, regions, windows and their keys.
#include "standin.h"

enum {
	MAX_KEYS = 1 << 18,
	TAG_BITS = 8, // the part of a key that a bind may change
	SMALLEST_PAGE = 4096,
};

// An mkey is a region or a window, with what its key allows.
struct mkey {
	union {
		struct ibv_mr mr;
		struct ibv_mw mw;
	} abi;
	enum kind kind;
	struct ibv_pd *pd;
	uint32_t key;
	uint64_t start, length;
	unsigned access;
	int windows;          // bound to this region
	struct mkey *region; // that this window is bound to, or null
	uint32_t qp_num;      // that bound it
};

static pthread_rwlock_t keys_lock = PTHREAD_RWLOCK_INITIALIZER;
static struct mkey *mkeys[MAX_KEYS];
static atomic_int relaxed_regions;

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
	if (cgroup_refuses())
		return refuse(EAGAIN);
	struct ibv_pd *pd = new_object(PD, sizeof *pd);

	pd->context = (struct context *)context;
	return pd;
}

int ibv_dealloc_pd(struct ibv_pd *pd)
{
	if (pd->users)
		return EBUSY;
	free_object(PD, pd);
	return 0;
}

// new_mkey takes the table's entries in turn, so that a stale key stays invalid for long.
static struct mkey *new_mkey(struct mkey wanted)
{
	static uint32_t last;
	struct mkey *mkey = NULL;

	pthread_rwlock_wrlock(&keys_lock);
	for (int tries = 0; tries < MAX_KEYS && !mkey; tries++) {
		last = last % (MAX_KEYS - 1) + 1;
		if (mkeys[last])
			continue;
		mkey = new_object(wanted.kind, sizeof *mkey);
		*mkey = wanted;
		mkey->key = last << TAG_BITS;
		mkey->pd->users++;
		mkeys[last] = mkey;
	}
	pthread_rwlock_unlock(&keys_lock);
	return mkey ?: refuse(ENOMEM);
}

static void unbind(struct mkey *window)
{
	if (window->region)
		window->region->windows--;
	window->region = NULL;
	window->access = 0;
}

static int free_mkey(struct mkey *mkey)
{
	pthread_rwlock_wrlock(&keys_lock);
	bool busy = mkey->windows > 0;

	if (!busy) {
		unbind(mkey);
		mkeys[mkey->key >> TAG_BITS] = NULL;
		mkey->pd->users--;
		free_object(mkey->kind, mkey);
	}
	pthread_rwlock_unlock(&keys_lock);
	return busy ? EBUSY : 0;
}

static struct mkey *find_mkey(const struct qp *qp, uint32_t key)
{
	struct mkey *mkey = key >> TAG_BITS < MAX_KEYS ? mkeys[key >> TAG_BITS] : NULL;

	return mkey && mkey->key == key && mkey->pd == qp->pd ? mkey : NULL;
}

static bool covers(const struct mkey *mkey, uint64_t start, uint64_t length)
{
	return start >= mkey->start && length <= mkey->length && start - mkey->start <= mkey->length - length;
}

// commit gives a range its pages, as pinning does. Otherwise, where transfers copy nothing, every
// read would hit the one page of zeros.
static void commit(char *start, size_t length)
{
	for (size_t i = 0; i < length; i += SMALLEST_PAGE)
		__atomic_fetch_or((volatile char *)start + i, 0, __ATOMIC_RELAXED);
}

// standin_relaxed_regions counts the regions that were registered with relaxed ordering.
int standin_relaxed_regions(void)
{
	return relaxed_regions;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *start, size_t length, uint64_t iova, unsigned access)
{
	if (iova != (uintptr_t)start)
		return refuse(EOPNOTSUPP);
	if (access & IBV_ACCESS_REMOTE_WRITE && !(access & IBV_ACCESS_LOCAL_WRITE))
		return refuse(EINVAL);
	struct mkey *region = new_mkey((struct mkey){
		.kind = REGION, .pd = pd, .start = (uintptr_t)start, .length = length, .access = access});

	if (!region)
		return NULL;
	if (access & IBV_ACCESS_RELAXED_ORDERING)
		relaxed_regions++;
	if (access & IBV_ACCESS_LOCAL_WRITE)
		commit(start, length);
	count_pinned(length, 1);
	region->abi.mr.lkey = region->key;
	region->abi.mr.rkey = region->key;
	return &region->abi.mr;
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
	struct mkey *region = (struct mkey *)mr;
	size_t length = region->length;
	int error = free_mkey(region);

	if (!error)
		count_pinned(length, -1);
	return error;
}

struct ibv_mw *alloc_window(struct ibv_pd *pd, enum ibv_mw_type type)
{
	if (profile.windows == WINDOWS_REFUSED)
		return refuse(ENOTSUP);
	struct mkey *window = new_mkey((struct mkey){.kind = WINDOW, .pd = pd});

	if (!window)
		return NULL;
	window->abi.mw.rkey = window->key;
	return &window->abi.mw;
}

int free_window(struct ibv_mw *mw)
{
	return free_mkey((struct mkey *)mw);
}

static bool may_bind(const struct qp *qp, const struct mkey *window, const struct mkey *region, const struct ibv_send_wr *wr)
{
	unsigned needs = IBV_ACCESS_MW_BIND;

	if (wr->bind_mw__bind_info__mw_access_flags & IBV_ACCESS_REMOTE_WRITE)
		needs |= IBV_ACCESS_LOCAL_WRITE;
	return !window->region && window->pd == qp->pd && region->pd == qp->pd && (region->access & needs) == needs &&
	       wr->bind_mw__rkey >> TAG_BITS == window->key >> TAG_BITS &&
	       covers(region, wr->bind_mw__bind_info__addr, wr->bind_mw__bind_info__length);
}

enum ibv_wc_status bind_window(struct qp *qp, const struct ibv_send_wr *wr)
{
	struct mkey *window = (struct mkey *)wr->bind_mw__mw, *region = (struct mkey *)wr->bind_mw__bind_info__mr;

	if (profile.skips_key_checks)
		return IBV_WC_SUCCESS;
	pthread_rwlock_wrlock(&keys_lock);
	bool allowed = may_bind(qp, window, region, wr);

	if (allowed) {
		window->key = wr->bind_mw__rkey;
		window->start = wr->bind_mw__bind_info__addr;
		window->length = wr->bind_mw__bind_info__length;
		window->access = wr->bind_mw__bind_info__mw_access_flags;
		window->qp_num = qp->num;
		window->region = region;
		region->windows++;
	}
	pthread_rwlock_unlock(&keys_lock);
	return allowed ? IBV_WC_SUCCESS : IBV_WC_MW_BIND_ERR;
}

enum ibv_wc_status invalidate_window(struct qp *qp, uint32_t key)
{
	if (profile.skips_key_checks)
		return IBV_WC_SUCCESS;
	pthread_rwlock_wrlock(&keys_lock);
	struct mkey *window = find_mkey(qp, key);
	bool allowed = window && window->region && window->qp_num == qp->num;

	if (allowed)
		unbind(window);
	pthread_rwlock_unlock(&keys_lock);
	return allowed ? IBV_WC_SUCCESS : IBV_WC_MW_BIND_ERR;
}

void keys_hold(void)
{
	if (!profile.skips_key_checks)
		pthread_rwlock_rdlock(&keys_lock);
}

void keys_release(void)
{
	if (!profile.skips_key_checks)
		pthread_rwlock_unlock(&keys_lock);
}

// key_allows takes a remote key in range.lkey too. An access of 0 is a local read.
bool key_allows(const struct qp *qp, struct ibv_sge range, unsigned access)
{
	if (profile.skips_key_checks || range.length == 0)
		return true;
	const struct mkey *mkey = find_mkey(qp, range.lkey);
	bool remote = access & (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE);

	if (!mkey || (mkey->kind == WINDOW && (!remote || mkey->qp_num != qp->num)))
		return false;
	return (mkey->access & access) == access && covers(mkey, range.addr, range.length);
}
