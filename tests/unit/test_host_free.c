/* A host is freed after its listeners, with whatever its cores have published since. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "host/host.h"

static void on_gap(void *gap_count, enum gap_cause, uint64_t, uint64_t)
{
	++*(size_t *)gap_count;
}

static void publish_gap(struct trumpet_core *core, uint64_t time_ns)
{
	trumpet_sweep(core, time_ns, 0);
	trumpet_core_missed(core, 1, time_ns, time_ns);
	trumpet_sweep(core, time_ns + 2 * NS_PER_S, 0);
}

static void test_unread_gap_reaches_no_listener(void **)
{
	struct host *host =
		host_new(&(struct host_settings){.core_memory = 16 << 20, .lazy_paging = true});
	struct trumpet_core *core = host_create_core(host);
	size_t gap_count = 0;

	assert_int_equal(host_open_core(host, core, NULL), 0);
	host_add_listener(host, &(struct host_listener){.on_gap = on_gap, .user = &gap_count});
	publish_gap(core, 1000 * NS_PER_S);
	host_gather(host);
	assert_true(gap_count);

	gap_count = 0;
	publish_gap(core, 1002 * NS_PER_S);
	host_free(host);
	assert_int_equal(gap_count, 0);
}

int main(void)
{
	const struct CMUnitTest tests[] = {cmocka_unit_test(test_unread_gap_reaches_no_listener)};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
