#include "source.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>

#include "util/buffer.h"

#define MAX_SHIFT_SECONDS INT64_C(4000000000)

static int set_shift(void *field, const char *text, struct trumpet_error *error)
{
	char *end;
	const long long seconds = strtoll(text, &end, 10);

	if (end == text || *end || seconds > MAX_SHIFT_SECONDS || seconds < -MAX_SHIFT_SECONDS)
		return error_set(error, EINVAL, "'%s' is not a whole number of seconds", text);
	*(struct capture_shift *)field = (struct capture_shift){true, seconds};
	return 0;
}

#define AT(member) offsetof(struct source_settings, member)
const struct option_spec source_options[] = {
	{"no-promiscuous", 0, NULL, "see only the packets addressed to this host", option_set_flag,
	 AT(no_promiscuous)},
	{"forward", 0, NULL, "forward between DPDK ports 0 and 1, 2 and 3, ...", option_set_flag,
	 AT(forward)},
	{"queues", 0, "N", "receive queues on each DPDK port (default: one\nfor each core)",
	 option_set_count, AT(queue_count)},
	{"mbufs", 0, "N", "packet buffers for each DPDK port (default: what\nits queues hold)",
	 option_set_count, AT(mbuf_count)},
	{"mtu", 0, "BYTES",
	 "the largest IP packet that each DPDK port receives\n(default: the port's own MTU)",
	 option_set_count, AT(mtu)},
	{"busy-poll", 0, NULL, "never sleep on idle DPDK ports", option_set_flag, AT(busy_poll)},
	{"pace", 0, NULL, "play the files of net_pcap ports at their own pace", option_set_flag,
	 AT(pace)},
	{"shift", 0, "SECONDS", "with --pace, play each packet this long after its\ntimestamp",
	 set_shift, AT(shift)},
	{0},
};

int source_settings_validate(struct source_settings *settings, const struct cli_operands *operands,
			     struct trumpet_error *error)
{
	const bool has_interfaces = settings->interfaces.names.count;
	const bool has_port_options = settings->forward || settings->queue_count ||
				      settings->mbuf_count || settings->mtu ||
				      settings->busy_poll || settings->pace;

	settings->eal_arguments = operands->items + operands->separator_index;
	settings->eal_count = operands->count - operands->separator_index;
	if (operands->separator_index)
		return error_set(error, EINVAL, "unexpected argument '%s'", operands->items[0]);
	if (has_interfaces == (settings->eal_count > 0))
		return error_set(error, EINVAL, "give either --interface NAME or -- EAL-ARGS");
	if (has_interfaces && has_port_options)
		return error_set(
			error, EINVAL,
			"--forward, --queues, --mbufs, --mtu, --busy-poll and --pace are for "
			"DPDK ports, not for --interface");
	if (settings->shift.is_set && !settings->pace)
		return error_set(error, EINVAL, "--shift needs --pace");
	return interface_settings_validate(&settings->interfaces, error);
}

int source_open(const struct source_settings *settings, struct packet_source **source,
		struct trumpet_error *error)
{
	stop_catch_signal(SIGINT, false);
	stop_catch_signal(SIGTERM, false);
	/* `tpm run` blocks SIGHUP for its reload thread, so there it never reaches the handler. */
	stop_catch_signal(SIGHUP, true);
	return (settings->interfaces.names.count ? &interface_source_ops : &dpdk_source_ops)
		->open(settings, source, error);
}

void source_announce(const struct packet_source *source, unsigned core_count)
{
	SCOPED_BUFFER names = {0};

	for (size_t i = 0; i < source->port_count; i++) {
		const struct source_port_stats port = source->ops->get_port_stats(source, i);

		buffer_printf(&names, "%s%s", i ? ", " : "", port.name);
	}
	cli_print_message("watching %s on %u core%s", buffer_cstr(&names), core_count,
			  PLURAL_SUFFIX(core_count));
}

void source_print_summary(const struct packet_source *source)
{
	SCOPED_BUFFER out = {0};

	for (size_t i = 0; i < source->port_count; i++) {
		const struct source_port_stats port = source->ops->get_port_stats(source, i);

		buffer_put_escaped(&out, port.name);
		buffer_printf(&out, ": %s received, ", COUNT_TEXT(port.received));
		if (port.overflows && !port.dropped)
			buffer_printf(&out,
				      "possibly some dropped (a receive ring may have been full %s "
				      "time%s)",
				      COUNT_TEXT(port.overflows), PLURAL_SUFFIX(port.overflows));
		else
			buffer_printf(&out, "%s dropped", COUNT_TEXT(port.dropped));
		if (port.unsent)
			buffer_printf(&out,
				      ", %s not forwarded because the transmit queue was full",
				      COUNT_TEXT(port.unsent));
		buffer_puts(&out, "\n");
	}
	fputs(buffer_cstr(&out), stderr);
}
