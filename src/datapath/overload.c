#include "datapath/overload.h"

#include <math.h>

constexpr uint64_t UPDATE_PERIOD_NS = 10 * NS_PER_MS;
constexpr uint64_t HOLD_DOWN_NS = NS_PER_S; /* shedding ends this long after the last overload */

/* The share of the core that the monitor may use; the switch needs the rest. */
static const double monitor_share = 0.5;
/* Shedding cannot help if new flows cost less than this fraction of the packets' cost. */
static const double min_flow_share = 0.25;

enum { MIN_SHED_PACKETS = 2, MAX_SHED_PACKETS = 64 };

/* A moving average. Samples are capped, since a preempted thread gives an outlier. */
static void update_average(double *average, double sample)
{
	*average = *average ? *average + (fmin(sample, 4 * *average) - *average) / 16 : sample;
}

void overload_add_timing(struct overload *overload, uint32_t packets, uint64_t burst_ns,
			 uint32_t flow_count, uint64_t flows_ns)
{
	if (flow_count)
		update_average(&overload->flow_ns, (double)flows_ns / flow_count);
	update_average(&overload->packet_ns,
		       (double)sub_saturate_u64(burst_ns, flows_ns) / packets);
}

void overload_update(struct overload *overload, uint64_t now_ns)
{
	const struct load_counts load = overload->load;
	const double elapsed = (double)(now_ns - overload->updated_ns);

	if (elapsed < UPDATE_PERIOD_NS)
		return;
	overload->load = (struct load_counts){0};
	overload->updated_ns = now_ns;

	const double budget_ns = monitor_share * elapsed / (double)(load.packets + load.missed + 1);
	const double flow_cost_ns =
		overload->flow_ns * (double)load.new_flows / (double)(load.packets + 1);
	const bool is_overloaded = flow_cost_ns > min_flow_share * overload->packet_ns &&
				   overload->packet_ns + flow_cost_ns > budget_ns;

	if (is_overloaded && (load.missed || overload->shed_bytes))
		overload->overloaded_ns = now_ns;
	if (is_overloaded && load.missed) {
		const double slack_ns =
			fmax(budget_ns - overload->packet_ns, overload->flow_ns / MAX_SHED_PACKETS);
		const double packets = fmax(ceil(overload->flow_ns / slack_ns), MIN_SHED_PACKETS);
		const double bytes = packets * (double)load.new_flow_bytes / (double)load.new_flows;

		overload->shed_bytes = (uint32_t)fmax(bytes, overload->shed_bytes);
	} else if (now_ns - overload->overloaded_ns >= HOLD_DOWN_NS) {
		overload->shed_bytes = 0;
	}
}
