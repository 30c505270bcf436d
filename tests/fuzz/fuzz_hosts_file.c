/*
 * The state directory's file `hosts`, in either version. A controller that accepts one must run
 * with it, and save a file that gives the next controller the same hosts.
 */
#include "controller/controller.h"
#include "fuzz.h"
#include "language/sets.h"

constexpr uint64_t START_NS = 1799529752 * NS_PER_S;

static void on_send(void *, const struct peer_address *, const uint8_t *, size_t)
{
}

static void on_save(void *saved, const uint8_t *bytes, size_t size)
{
	buffer_clear(saved);
	buffer_append(saved, bytes, size);
}

/* NULL if the file is refused. */
static struct controller *load_hosts(const void *file, size_t size, struct buffer *saved)
{
	const struct controller_callbacks callbacks = {
		.send = on_send, .save_hosts = on_save, .user = saved};
	const struct controller_settings settings = {.saved_hosts = file, .saved_hosts_size = size};
	struct controller *controller;

	return controller_new(&settings, &callbacks, START_NS, &controller, NULL) ? NULL
										  : controller;
}

static void compare_hosts(const struct controller *first, const struct controller *second)
{
	REQUIRE(controller_get_host_count(first) == controller_get_host_count(second));
	for (uint32_t number = 0; number < controller_get_host_count(first); number++) {
		struct controller_host_status a, b;
		const bool is_known = controller_get_host_status(first, number, &a);

		REQUIRE(is_known == controller_get_host_status(second, number, &b));
		REQUIRE(!is_known || (!strcmp(a.name, b.name) && a.state == b.state &&
				      a.learns_addresses == b.learns_addresses &&
				      value_set_equal(&a.owned, &b.owned)));
	}
}

static void run_controller(struct controller *controller)
{
	static const char source[] = "event e where dstIP = 10.0.0.0/8 show prev(count()) every 1s";
	static const uint64_t elapsed_s[] = {0, 3, 6, 700, 703, 706};
	static struct event_file events;

	REQUIRE(events.count || !event_file_parse(source, strlen(source), "fuzz", &events, NULL));
	REQUIRE(!controller_add_event(controller, events.events[0], 0, NULL));
	for (size_t i = 0; i < ARRAY_SIZE(elapsed_s); i++)
		controller_run(controller, START_NS + elapsed_s[i] * NS_PER_S);

	struct controller_host_status host;

	for (uint32_t number = 0; number < controller_get_host_count(controller); number++)
		if (controller_get_host_status(controller, number, &host))
			REQUIRE(!controller_forget_host(controller, host.name, NULL));
	controller_run(controller, START_NS + 707 * NS_PER_S);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct buffer saved[2] = {0};
	struct controller *first = size ? load_hosts(data, size, &saved[0]) : NULL;

	if (first) {
		struct controller *second =
			load_hosts(saved[0].bytes.items, saved[0].bytes.count, &saved[1]);

		REQUIRE(second);
		compare_hosts(first, second);
		run_controller(first);
		controller_free(first);
		controller_free(second);
	}
	buffer_free(&saved[0]);
	buffer_free(&saved[1]);
	return 0;
}
