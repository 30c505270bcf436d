#include "options.h"

#include <errno.h>

#include "workers.h"

enum { MIN_BUFFER_SIZE = 64 << 10, MAX_BUFFER_SIZE = 1 << 30 };

#define AT(member) offsetof(struct interface_settings, member)
const struct option_spec interface_options[] = {
	{"interface", 'i', "NAME",
	 "watch a Linux interface, those that match a shell\npattern, or 'any'; may be repeated",
	 option_add_string, AT(names)},
	{"buffer", 0, "SIZE",
	 "size of each kernel ring for --interface, one for\neach processor up to 8 (default "
	 "16MiB)",
	 option_set_size, AT(buffer)},
	{"threads", 0, "N", "threads that measure interfaces (default: 1, and\nmore under load)",
	 option_set_count, AT(thread_count)},
	{0},
};

int interface_settings_validate(const struct interface_settings *settings,
				struct trumpet_error *error)
{
	if (!settings->names.count && (settings->buffer || settings->thread_count))
		return error_set(error, EINVAL, "%s is for --interface, not for DPDK ports",
				 settings->buffer ? "--buffer" : "--threads");
	if (settings->buffer &&
	    (settings->buffer < MIN_BUFFER_SIZE || settings->buffer > MAX_BUFFER_SIZE))
		return error_set(error, EINVAL, "--buffer must be from 64KiB to 1GiB");
	if (settings->thread_count > MAX_WORKERS)
		return error_set(error, EINVAL, "--threads is %u, and the maximum is %d",
				 settings->thread_count, MAX_WORKERS);
	return 0;
}
