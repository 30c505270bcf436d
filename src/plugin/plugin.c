/*
 * libtrumpet-dpdk.so: a monitor inside an unmodified DPDK program. EAL's option -d loads it, and
 * TRUMPET_ARGS configures it. On any failure it logs the cause, and the program continues.
 */
#include <errno.h>
#include <unistd.h>
#include <wordexp.h>

#include <rte_log.h>
#include <rte_telemetry.h>
#include <rte_version.h>

#include "app/run/live_monitor.h"
#include "monitor/monitor.h"
#include "plugin/attach.h"
#include "plugin/thread_slots.h"
#include "util/buffer.h"
#include "util/counter_ids.h"
#include "util/thread.h"

#if RTE_VERSION < RTE_VERSION_NUM(23, 3, 0, 0)
#define rte_tel_data_add_dict_uint rte_tel_data_add_dict_u64
#endif

/* Each reading calls the driver concurrently with the program, so readings are infrequent. */
constexpr uint64_t HEALTH_POLL_PERIOD_NS = 100 * NS_PER_MS;

enum { HEALTH_THREAD_PERIOD_US = 10'000 };
enum { MAINTENANCE_PERIOD_US = 2000, RETRY_PERIODS = 5000 };

static int log_type;
static pid_t owner_pid;
static wordexp_t arguments;
static struct live_settings settings;
static pthread_t maintenance_thread, health_thread;
static atomic_bool is_stopping;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* protects the next two */
static struct trumpet *monitor;
static struct trumpet_error last_error;

static void on_log(enum trumpet_log_level level, const char *message, void *)
{
	static const uint32_t levels[] = {[TRUMPET_LOG_ERROR] = RTE_LOG_ERR,
					  [TRUMPET_LOG_WARNING] = RTE_LOG_WARNING,
					  [TRUMPET_LOG_INFO] = RTE_LOG_NOTICE};
	SCOPED_BUFFER line = {0};

	buffer_put_escaped(&line, message);
	rte_log(levels[level], (uint32_t)log_type, "trumpet: %s\n", buffer_cstr(&line));
}

static void record_failure(const char *consequence, const struct trumpet_error *cause)
{
	LOCK_GUARD(&lock);
	error_set(&last_error, EIO, "%s: %s", consequence, cause->message);
	on_log(TRUMPET_LOG_ERROR, last_error.message, NULL);
}

static void on_output_error(void)
{
	record_failure("firings or exports are no longer written",
		       &(struct trumpet_error){"the output has failed"});
}

static int on_status_request(const char *, const char *, struct rte_tel_data *data)
{
	rte_tel_data_start_dict(data);
	rte_tel_data_add_dict_string(data, "version", TRUMPET_VERSION);
	rte_tel_data_add_dict_uint(data, "ports", attach_count_ports());
	rte_tel_data_add_dict_uint(data, "threads", thread_slots_count_used());
	LOCK_GUARD(&lock);
	rte_tel_data_add_dict_uint(data, "lines_lost", live_monitor_get_lines_lost());
	rte_tel_data_add_dict_string(data, "error", last_error.message);
	return 0;
}

static int on_counters_request(const char *, const char *, struct rte_tel_data *data)
{
	uint64_t values[COUNTER_COUNT];
	LOCK_GUARD(&lock);

	if (monitor)
		monitor_get_counters(monitor, values);
	rte_tel_data_start_dict(data);
	for (enum counter_id id = 0; monitor && id < COUNTER_COUNT; id++)
		rte_tel_data_add_dict_uint(data, counter_describe(id).name, values[id]);
	return 0;
}

static void *run_maintenance(void *unused)
{
	const struct health_settings health_settings = {
		HEALTH_POLL_PERIOD_NS, .are_ports_optional = true, .logger.on_log = on_log};
	struct trumpet_error error;

	for (unsigned periods_until_retry = 0; !is_stopping; usleep(MAINTENANCE_PERIOD_US)) {
		if (attach_to_new_queues(&health_settings, &error)) {
			record_failure("not monitoring", &error);
			break;
		}
		thread_slots_pause_inactive();
		if (periods_until_retry) {
			periods_until_retry--;
		} else if (thread_slots_add_spares(&error)) {
			record_failure("new threads will go unwatched", &error);
			periods_until_retry = RETRY_PERIODS;
		}
	}
	return unused;
}

/* Separate from the maintenance thread, which must not block on a slow driver. */
static void *run_health_poller(void *unused)
{
	for (; !is_stopping; usleep(HEALTH_THREAD_PERIOD_US))
		attach_poll_health();
	return unused;
}

static void stop_threads(void)
{
	is_stopping = true;
	thread_join(&maintenance_thread);
	thread_join(&health_thread);
}

static int start_threads(struct trumpet_error *error)
{
	const int rc =
		thread_start(&health_thread, "trumpet-health", run_health_poller, NULL, error)
			?: thread_start(&maintenance_thread, "trumpet-maint", run_maintenance, NULL,
					error);

	if (rc)
		stop_threads();
	return rc;
}

static int read_settings(struct trumpet_error *error)
{
	static const struct cli_command command = {.options = {LIVE_OPTION_GROUPS(0)},
						   .settings = &settings};
	struct cli_operands operands;
	const char *text = getenv("TRUMPET_ARGS");

	if (!text)
		return error_set(error, EINVAL, "the variable is not set");
	arguments.we_offs = 1;
	if (wordexp(text, &arguments, WRDE_DOOFFS | WRDE_NOCMD | WRDE_UNDEF))
		return error_set(
			error, EINVAL,
			"it is split as a shell would, so close each quote, and put quotes "
			"around any of |&;<>(){}$`");
	arguments.we_wordv[0] = "trumpet";

	const int rc = options_parse(&command, (int)arguments.we_wordc + 1, arguments.we_wordv,
				     &operands, error);

	if (rc == OPTIONS_HELP)
		return error_set(error, EINVAL, "for its options, see 'tpm run --help'");
	return rc ? rc : live_settings_validate(&settings, error);
}

static int start_monitor(struct trumpet_error *error)
{
	struct trumpet *opened;

	settings.logger.on_log = on_log;
	settings.on_output_error = on_output_error;
	int rc = live_monitor_open(&settings, &opened, error);

	if (rc)
		return rc;
	rc = thread_slots_open(opened, error) ?: start_threads(error);
	if (rc)
		live_monitor_close(NULL);
	else
		monitor = opened;
	return rc;
}

/* EAL has not yet pinned the calling thread, so the monitor's own threads may run anywhere. */
__attribute__((constructor)) static void start_plugin(void)
{
	struct trumpet_error error;

	owner_pid = getpid();
	log_type = rte_log_register("trumpet");
	rte_telemetry_register_cmd(
		"/trumpet/status", on_status_request,
		"Returns what Trumpet watches, and its last error. No parameters");
	rte_telemetry_register_cmd("/trumpet/counters", on_counters_request,
				   "Returns Trumpet's counters. No parameters");
	if (read_settings(&error))
		record_failure("not monitoring, because of TRUMPET_ARGS", &error);
	else if (start_monitor(&error))
		record_failure("not monitoring", &error);
	else
		on_log(TRUMPET_LOG_INFO, "watching every port", NULL);
}

__attribute__((destructor)) static void stop_plugin(void)
{
	struct trumpet_error error;

	/* A forked child has none of the threads. */
	if (!monitor || getpid() != owner_pid)
		return;
	stop_threads();
	pthread_mutex_lock(&lock);
	monitor = NULL;
	pthread_mutex_unlock(&lock);
	if (thread_slots_close() && live_monitor_close(&error))
		on_log(TRUMPET_LOG_ERROR, error.message, NULL);
}
