/* Connects the host to its links, and has the state that they share. */
#include <sodium.h>

#include "host/uplink/link.h"

static void on_watermark(void *user, uint64_t watermark_ns)
{
	FOR_EACH_LINK (link, (struct uplink *)user)
		result_log_advance(&link->results, watermark_ns);
}

static void on_gap(void *user, enum gap_cause cause, uint64_t from_ns, uint64_t until_ns)
{
	FOR_EACH_LINK (link, (struct uplink *)user)
		gap_report_add(&link->results.gaps, cause, from_ns, min_u64(until_ns, NEVER));
}

/*
 * A change of addresses is noticed after it happened, so it is dated back, though not into the
 * windows that have been delivered.
 */
static uint64_t backdate_change(const struct uplink *uplink, uint64_t now_ns)
{
	constexpr uint64_t MAX_DETECTION_DELAY_NS = 100 * NS_PER_MS;

	return min_u64(now_ns, max_u64(TAILQ_FIRST(&uplink->links)->results.delivered_ns,
				       sub_saturate_u64(now_ns, MAX_DETECTION_DELAY_NS)));
}

static void on_source_seen(void *user, enum source_origin origin, enum family family, u128 address)
{
	struct uplink *uplink = user;
	struct monotonic_clock clock = uplink->clock;

	clock.unix_ns = backdate_change(uplink, clock.unix_ns);
	if (!address_report_learn(&uplink->addresses, origin, family, address, clock))
		logger_warn_ratelimited(
			uplink->settings.logger, &uplink->address_warning, uplink->clock.ns,
			"this host sends from more than %d addresses, and cannot learn the rest; "
			"set them with --local",
			MAX_LEARNED_ADDRESSES);
}

struct uplink *uplink_new(struct host *host, const struct uplink_settings *settings)
{
	struct uplink *uplink = malloc(sizeof(*uplink));
	const struct host_listener listener = {
		on_watermark, settings->local ? NULL : on_source_seen, on_gap, uplink};

	if (!uplink)
		return NULL;
	*uplink = (struct uplink){
		.host = host,
		.settings = *settings,
		.learns_addresses = !settings->local,
		.has_tunnels = settings->replay,
	};
	host_set_name(host, settings->key.host);
	TAILQ_INIT(&uplink->links);
	randombytes_buf(&uplink->boot_id, sizeof(uplink->boot_id));
	trigger_pool_init(&uplink->pool, host, settings->replay, &uplink->clock);

	bool ok = !settings->local || address_report_declare(&uplink->addresses, settings->local);

	for (uint32_t i = 0; ok && i < max_u64(settings->seed_count, 1); i++)
		ok = link_new(uplink, &(struct uplink_destination){.seed_index = i});
	if (!ok) {
		uplink_free(uplink);
		return NULL;
	}
	host_add_listener(host, &listener);
	return uplink;
}

void uplink_free(struct uplink *uplink)
{
	if (!uplink)
		return;
	while (!TAILQ_EMPTY(&uplink->links))
		link_free(TAILQ_FIRST(&uplink->links));
	trigger_pool_free(&uplink->pool);
	address_report_free(&uplink->addresses);
	sodium_memzero(uplink, sizeof(*uplink));
	free(uplink);
}

int uplink_set_addresses(struct uplink *uplink, const struct trumpet_address *addresses,
			 size_t count, uint64_t now_ns, struct trumpet_error *error)
{
	return address_report_configure(&uplink->addresses, addresses, count,
					backdate_change(uplink, now_ns), error);
}

void uplink_set_key(struct uplink *uplink, const struct auth_key *key)
{
	uplink->settings.key = *key;
	FOR_EACH_LINK (link, uplink)
		if (session_set_key(&link->session, key))
			link_end_session(link);
}

static void set_time(struct uplink *uplink, uint64_t now_ns)
{
	monotonic_clock_advance(&uplink->clock, now_ns);
	FOR_EACH_LINK (link, uplink)
		session_set_time(&link->session, now_ns);
}

void uplink_receive(struct uplink *uplink, const uint8_t *datagram, size_t size, uint64_t now_ns)
{
	set_time(uplink, now_ns);
	FOR_EACH_LINK (link, uplink)
		if (link_receive(link, datagram, size))
			return;
}

/* Returns the ns until it is next due, or NEVER. */
static uint64_t commit_triggers(struct uplink *uplink)
{
	struct host_map *map = &uplink->pool.map;
	struct gap_report gaps = {0};
	const uint64_t wait_ns = trigger_pool_commit(&uplink->pool, &uplink->addresses, &gaps);

	FOR_EACH_LINK (link, uplink) {
		link->triggers.resend_from_ns =
			min_u64(link->triggers.resend_from_ns, map->resend_from_ns);
		if (gaps.has_unsent)
			gap_report_merge(&link->results.gaps, &gaps);
	}
	map->resend_from_ns = NEVER;
	if (gaps.has_unsent)
		gap_report_free(&gaps);
	return wait_ns;
}

uint64_t uplink_run(struct uplink *uplink, uint64_t now_ns)
{
	set_time(uplink, now_ns);

	uint64_t wait_ns = uplink->is_finished ? NEVER : commit_triggers(uplink);

	FOR_EACH_LINK (link, uplink)
		wait_ns = min_u64(wait_ns, sub_saturate_u64(link_run(link), uplink->clock.ns));
	return wait_ns;
}

void uplink_finish(struct uplink *uplink)
{
	uplink->is_finished = true;
	FOR_EACH_LINK (link, uplink)
		result_log_finish(&link->results);
}

bool uplink_is_delivering(const struct uplink *uplink)
{
	FOR_EACH_LINK (link, uplink) {
		const struct uplink_session *session = &link->session;

		if (session->channel && !session->logged_failure &&
		    (!link->is_goodbye_sent || channel_get_backlog(session->channel)))
			return true;
	}
	return false;
}
