#include "eal.h"

#include <errno.h>
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include <rte_devargs.h>
#include <rte_eal.h>
#include <rte_errno.h>
#include <rte_ethdev.h>
#include <rte_log.h>

#include "app/cli/command.h"
#include "util/vector.h"

typedef VECTOR(char *) argument_list;

static FILE *log_stream;
static struct eal_error first_error; /* under the stream's lock */
static char runtime_directory[PATH_MAX];
static cpu_set_t initial_affinity;

/* While EAL starts: copies of the standard descriptors, and the file that replaces one of them. */
static struct {
	bool is_active;
	int stdout_fd, stderr_fd, captured_fd;
} redirection;

/* Keeps the first line, without the "EAL: " or "some_function(): " that it starts with. */
static void record_error(const char *text, size_t size)
{
	char line[sizeof(first_error.message)];

	snprintf(line, sizeof(line), "%.*s", (int)min_u64(size, sizeof(line)), text);
	line[strcspn(line, "\n")] = 0;

	const char *start = line;

	for (size_t word_size; word_size = strcspn(start, " "),
			       word_size && start[word_size] && start[word_size - 1] == ':';)
		start += word_size + 1;
	if (!*first_error.message)
		snprintf(first_error.message, sizeof(first_error.message), "%s", start);
}

static ssize_t write_log(void *, const char *text, size_t size)
{
	/* rte_panic and rte_exit log at this level, and do not return. */
	if (rte_log_cur_msg_loglevel() == (int)RTE_LOG_CRIT)
		dprintf(redirection.is_active ? redirection.stderr_fd : STDERR_FILENO, "%.*s",
			(int)size, text);
	if (rte_log_cur_msg_loglevel() <= (int)RTE_LOG_ERR)
		record_error(text, size);
	return (ssize_t)size;
}

struct eal_error eal_pop_error(void)
{
	if (!log_stream)
		return first_error;
	flockfile(log_stream);

	const struct eal_error cleared = first_error;

	*first_error.message = 0;
	funlockfile(log_stream);
	return cleared;
}

struct eal_error eal_describe_error(int code)
{
	struct eal_error error = eal_pop_error();

	if (!*error.message)
		snprintf(error.message, sizeof(error.message), "%s", rte_strerror(-code));
	return error;
}

static bool has_option(const argument_list *arguments, const char *option)
{
	const size_t length = strlen(option);

	for (size_t i = 0; i < arguments->count; i++) {
		const char *argument = arguments->items[i];

		if (!strncmp(argument, option, length) &&
		    (!argument[length] || argument[length] == '='))
			return true;
	}
	return false;
}

/* Since 25.11, EAL refuses an option that is given twice. */
static bool add_option(argument_list *list, char *option)
{
	return has_option(list, option) || VECTOR_PUSH(list, option);
}

/* Keeps DPDK's state in memory, unless the user means to share it with other processes. */
static bool add_defaults(argument_list *list)
{
	static char prefix[sizeof("--file-prefix=tpm-2147483647")];
	const bool no_huge = has_option(list, "--no-huge");
	const bool uses_files = has_option(list, "--legacy-mem") || has_option(list, "--huge-dir");
	const bool can_unlink =
		!no_huge && uses_files && !has_option(list, "--single-file-segments");

	if (has_option(list, "--proc-type"))
		return true;
	snprintf(prefix, sizeof(prefix), "--file-prefix=tpm-%d", getpid());
	return (has_option(list, "--file-prefix") || VECTOR_PUSH(list, prefix)) &&
	       (has_option(list, "--telemetry") || add_option(list, "--no-telemetry")) &&
	       (!can_unlink || add_option(list, "--huge-unlink")) &&
	       add_option(list, no_huge || uses_files ? "--no-shconf" : "--in-memory");
}

/* Makes `target` a copy of `fd`, unless that could not be opened. */
static void redirect_fd(int fd, int target)
{
	if (fd >= 0)
		dup2(fd, target);
}

/*
 * Besides its log, EAL prints its usage to standard output and getopt's errors to standard error.
 */
static void begin_redirection(void)
{
	const int ignored = memfd_create("eal-output", 0);

	redirection.stdout_fd = dup(STDOUT_FILENO);
	redirection.stderr_fd = dup(STDERR_FILENO);
	redirection.captured_fd = memfd_create("eal-errors", 0);
	redirection.is_active = true;
	redirect_fd(ignored, STDOUT_FILENO);
	redirect_fd(redirection.captured_fd, STDERR_FILENO);
	close(ignored);
}

static void end_redirection(bool has_failed)
{
	char printed[sizeof(first_error.message)] = "";
	const ssize_t size = pread(redirection.captured_fd, printed, sizeof(printed), 0);

	if (has_failed && size > 0 && !strncmp(printed, "EAL-ARGS: ", strlen("EAL-ARGS: "))) {
		eal_pop_error();
		record_error(printed, (size_t)size);
	}
	fflush(stdout);
	redirect_fd(redirection.stdout_fd, STDOUT_FILENO);
	redirect_fd(redirection.stderr_fd, STDERR_FILENO);
	close(redirection.stdout_fd);
	close(redirection.stderr_fd);
	close(redirection.captured_fd);
	redirection.is_active = false;
}

/* Since 25.11, rte_eal_init calls exit on a wrong argument, and the cause would stay hidden. */
static void on_exit_during_init(int status, void *)
{
	if (!redirection.is_active)
		return;
	end_redirection(true);
	if (!status)
		return;
	cli_print_message("DPDK %s: %s",
			  status == -EINVAL ? "refuses its arguments" : "cannot start",
			  eal_describe_error(-EINVAL).message);
	_exit(status == -EINVAL ? EXIT_USAGE : EXIT_FAILURE);
}

static int init_quietly(argument_list *arguments)
{
	log_stream = fopencookie(NULL, "w", (cookie_io_functions_t){.write = write_log});
	rte_openlog_stream(log_stream);
	on_exit(on_exit_during_init, NULL);
	begin_redirection();

	const int parsed_count = rte_eal_init((int)arguments->count, arguments->items);

	end_redirection(parsed_count < 0);
	return parsed_count;
}

static void remove_runtime_directory(void)
{
	rmdir(runtime_directory);
}

static int report_init_failure(int code, struct trumpet_error *error)
{
	const struct eal_error logged = eal_describe_error(-code);
	const char *cause = logged.message;

	if (code == EINVAL && !strstr(cause, "plugin"))
		return error_set(error, EINVAL, "DPDK refuses its arguments: %s", cause);
	if (code == EACCES || code == ENOMEM)
		return error_set(error, ENOMEM,
				 "DPDK cannot get its memory (%s); run 'tpm doctor', or add "
				 "--no-huge if the ports are virtual",
				 cause);
	return error_set(error, EIO, "DPDK cannot start: %s", cause);
}

/* Names cannot be compared: for `-a 3b:00.0`, the device's is 0000:3b:00.0. */
static bool has_port(const struct rte_devargs *devargs)
{
	struct rte_eth_dev_info info;

	for (uint16_t port = 0; port < RTE_MAX_ETHPORTS; port++)
		if (rte_eth_dev_is_valid_port(port) && !rte_eth_dev_info_get(port, &info) &&
		    rte_dev_devargs(info.device) == devargs)
			return true;
	return false;
}

/* EAL continues without a device that fails, which would leave part of the traffic unmonitored. */
static int check_devices(struct trumpet_error *error)
{
	const struct eal_error logged = eal_pop_error();
	struct rte_devargs *device;

	RTE_EAL_DEVARGS_FOREACH (NULL, device) {
		if (device->policy == RTE_DEV_ALLOWED && !has_port(device))
			return error_set(error, ENODEV, "port %s will not start: %s", device->name,
					 *logged.message ? logged.message
							 : "no driver took it; run 'tpm doctor'");
	}
	if (!rte_eth_dev_count_avail())
		return error_set(error, ENODEV,
				 "DPDK found no ports; bind a NIC to vfio-pci (see 'tpm doctor'), "
				 "or add a --vdev");
	return 0;
}

static int init_eal(argument_list *arguments, struct trumpet_error *error)
{
	const bool is_verbose = has_option(arguments, "--log-level") ||
				has_option(arguments, "--help") || has_option(arguments, "-h");

	/* Telemetry, if enabled, removes its socket from the directory only at exit. */
	atexit(remove_runtime_directory);
	sched_getaffinity(0, sizeof(initial_affinity), &initial_affinity);

	const int parsed_count = is_verbose ? rte_eal_init((int)arguments->count, arguments->items)
					    : init_quietly(arguments);
	const int code = rte_errno;

	snprintf(runtime_directory, sizeof(runtime_directory), "%s", rte_eal_get_runtime_dir());
	remove_runtime_directory();
	if (parsed_count < 0)
		return report_init_failure(code, error);

	const int rc = (size_t)parsed_count + 1 < arguments->count
			       ? error_set(error, EINVAL, "'%s' is not an argument for DPDK",
					   arguments->items[parsed_count + 1])
			       : check_devices(error);

	if (rc)
		rte_eal_cleanup();
	return rc;
}

int eal_start(int count, char *const *arguments, struct trumpet_error *error)
{
	argument_list list = {0};
	bool has_memory = VECTOR_PUSH(&list, "EAL-ARGS");

	for (int i = 0; has_memory && i < count; i++)
		has_memory = VECTOR_PUSH(&list, arguments[i]);
	has_memory = has_memory && add_defaults(&list) && VECTOR_RESERVE(&list, list.count + 1);
	if (has_memory)
		list.items[list.count] = NULL;

	const int rc = has_memory ? init_eal(&list, error) : error_no_memory(error);

	VECTOR_FREE(&list);
	return rc;
}

void eal_leave_polling_cpus(void)
{
	cpu_set_t others = initial_affinity;
	unsigned lcore;

	RTE_LCORE_FOREACH (lcore) {
		const rte_cpuset_t polling = rte_lcore_cpuset(lcore);

		CPU_OR(&others, &others, &polling);
		CPU_XOR(&others, &others, &polling);
	}
	sched_setaffinity(0, sizeof(others), CPU_COUNT(&others) ? &others : &initial_affinity);
}
