#include "server/capability.h"

#include <errno.h>
#include <linux/capability.h>
#include <sys/syscall.h>
#include <unistd.h>

int capability_drop_net_admin(struct trumpet_error *error)
{
	struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
	struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = {0};
	struct __user_cap_data_struct *word = &sets[CAP_TO_INDEX(CAP_NET_ADMIN)];

	if (syscall(SYS_capget, &header, sets) == 0) {
		/* The kernel keeps the ambient set within the permitted and inheritable sets. */
		word->effective &= ~CAP_TO_MASK(CAP_NET_ADMIN);
		word->permitted &= ~CAP_TO_MASK(CAP_NET_ADMIN);
		word->inheritable &= ~CAP_TO_MASK(CAP_NET_ADMIN);
		if (syscall(SYS_capset, &header, sets) == 0)
			return 0;
	}
	return error_set(error, EPERM, "cannot drop CAP_NET_ADMIN: %m");
}
