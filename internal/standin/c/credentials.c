// The kernel takes a write to an RDMA file only from a thread with the same credentials object as the
// opener: include/rdma/ib.h ib_safe_file_access in Linux 6.12. Here a thread's name stands for its
// credentials, since it is inherited in the same way, and needs no privilege to change. See
// ChangeUser.
#include <sys/prctl.h>

#include "standin.h"

struct credentials current_credentials(void)
{
	struct credentials own = {0};

	if (!profile.skips_key_checks)
		prctl(PR_GET_NAME, own.name);
	return own;
}

bool may_write(const struct credentials *opener)
{
	return !strcmp(current_credentials().name, opener->name);
}
