#include "address_watcher.h"

#include <errno.h>
#include <linux/netconf.h>
#include <unistd.h>

#include "monitor/monitor.h"
#include "netlink.h"
#include "ownership.h"
#include "util/clock.h"

enum {
	/* A table is dumped for at most a twentieth of the time, however often it changes. */
	DUMP_PAUSE_FACTOR = 20,
	MAX_NEXT_HOPS = 4096,
	MAX_ASSIGNED_ADDRESSES = 32768,
};

enum rtnl_table { TABLE_ADDRESSES, TABLE_ROUTES, TABLE_FORWARDING, TABLE_NEIGHBOURS, TABLE_COUNT };

/* An entry of a bridge's forwarding database. */
struct bridge_entry {
	uint32_t bridge;
	uint8_t mac[ETH_ALEN];
	uint32_t port;
};

struct address_watcher {
	struct address_watcher_settings settings;
	struct mnl_socket *address_socket; /* also hears the guests' namespaces */
	struct mnl_socket *route_socket;
	struct {
		bool is_current;
		uint64_t next_dump_ns;
	} tables[TABLE_COUNT];
	uint64_t now_ns, device_generation;
	bool has_changed;

	struct ownership_facts facts;
	struct ownership_facts staged; /* what the current dump has read */
	VECTOR(struct bridge_entry)
	bridge_entries; /* sorted; only during a dump of the neighbours */
	struct owned_addresses published, derived;
	bool has_published;
};

static struct ip_address parse_address(const struct nlattr *attribute)
{
	return attribute ? ip_address_make(mnl_attr_get_payload(attribute),
					   mnl_attr_get_payload_len(attribute))
			 : (struct ip_address){0};
}

/* Addresses */

/* On a point-to-point link, IFA_ADDRESS is the peer's. */
static struct ip_address parse_local_address(const struct nlmsghdr *message)
{
	const struct netlink_attributes attributes =
		netlink_parse_message(message, sizeof(struct ifaddrmsg));

	return parse_address(attributes.items[IFA_LOCAL] ?: attributes.items[IFA_ADDRESS]);
}

static int on_address_entry(const struct nlmsghdr *message, int, void *user)
{
	struct ownership_facts *staged = &((struct address_watcher *)user)->staged;
	const struct ifaddrmsg *header = mnl_nlmsg_get_payload(message);
	const struct assigned_address entry = {header->ifa_index, parse_local_address(message)};

	if (!ip_address_is_ownable(&entry.address) ||
	    header->ifa_flags & (IFA_F_TENTATIVE | IFA_F_DADFAILED) ||
	    staged->addresses.count == MAX_ASSIGNED_ADDRESSES)
		return 0;
	return VECTOR_PUSH(&staged->addresses, entry) ? 0 : -ENOMEM;
}

static int dump_addresses(struct address_watcher *watcher)
{
	watcher->staged.addresses.count = 0;

	const int rc = netlink_request(RTM_GETADDR, NLM_F_DUMP, &(struct ifaddrmsg){0},
				       sizeof(struct ifaddrmsg), on_address_entry, watcher);
	auto const previous = watcher->facts.addresses;

	if (!rc) {
		watcher->facts.addresses = watcher->staged.addresses;
		watcher->staged.addresses = previous;
	}
	return rc;
}

/* Routes */

static int add_next_hop(struct ownership_facts *staged, const struct rtmsg *route, uint32_t ifindex,
			const struct netlink_attributes *attributes)
{
	const struct nlattr *via = attributes->items[RTA_VIA];
	struct next_hop hop = {ifindex, parse_address(attributes->items[RTA_GATEWAY]),
			       .is_default = !route->rtm_dst_len};

	if (via && mnl_attr_get_payload_len(via) > sizeof(struct rtvia))
		hop.gateway = ip_address_make((const char *)mnl_attr_get_payload(via) +
						      sizeof(struct rtvia),
					      mnl_attr_get_payload_len(via) - sizeof(struct rtvia));
	if (!ifindex || (!hop.gateway.version && !hop.is_default))
		return 0;
	for (size_t i = staged->next_hops.count; i--;) {
		struct next_hop *known = &staged->next_hops.items[i];

		if (known->ifindex == ifindex &&
		    !ip_address_compare(&known->gateway, &hop.gateway)) {
			known->is_default |= hop.is_default;
			return 0;
		}
	}
	if (staged->next_hops.count >= MAX_NEXT_HOPS && !hop.is_default)
		return 0;
	return VECTOR_PUSH(&staged->next_hops, hop) ? 0 : -ENOMEM;
}

static int on_route_entry(const struct nlmsghdr *message, int, void *user)
{
	struct ownership_facts *staged = &((struct address_watcher *)user)->staged;
	const struct rtmsg *route = mnl_nlmsg_get_payload(message);

	if (route->rtm_type != RTN_UNICAST ||
	    (route->rtm_family != AF_INET && route->rtm_family != AF_INET6))
		return 0;

	const struct netlink_attributes attributes = netlink_parse_message(message, sizeof(*route));
	const struct nlattr *paths = attributes.items[RTA_MULTIPATH];
	int rc = add_next_hop(staged, route, netlink_get_u32(attributes.items[RTA_OIF]),
			      &attributes);
	int remaining = paths ? mnl_attr_get_payload_len(paths) : 0;

	for (const struct rtnexthop *path = paths ? mnl_attr_get_payload(paths) : NULL;
	     !rc && remaining >= (int)sizeof(*path) && RTNH_OK(path, remaining);
	     remaining -= RTNH_ALIGN(path->rtnh_len), path = RTNH_NEXT(path)) {
		const struct netlink_attributes path_attributes =
			netlink_parse_payload(path + 1, path->rtnh_len - sizeof(*path));

		rc = add_next_hop(staged, route, (uint32_t)path->rtnh_ifindex, &path_attributes);
	}
	return rc;
}

static int dump_routes(struct address_watcher *watcher)
{
	watcher->staged.next_hops.count = 0;

	const int rc = netlink_request(RTM_GETROUTE, NLM_F_DUMP, &(struct rtmsg){0},
				       sizeof(struct rtmsg), on_route_entry, watcher);
	auto const previous = watcher->facts.next_hops;

	if (!rc) {
		watcher->facts.next_hops = watcher->staged.next_hops;
		watcher->staged.next_hops = previous;
	}
	return rc;
}

/* Forwarding */

static int on_netconf_entry(const struct nlmsghdr *message, int, void *user)
{
	struct ownership_facts *staged = &((struct address_watcher *)user)->staged;
	const struct netconfmsg *header = mnl_nlmsg_get_payload(message);

	if (netlink_get_u32(
		    netlink_parse_message(message, sizeof(*header)).items[NETCONFA_FORWARDING])) {
		staged->forwards_ipv4 |= header->ncm_family == AF_INET;
		staged->forwards_ipv6 |= header->ncm_family == AF_INET6;
	}
	return 0;
}

static int dump_forwarding(struct address_watcher *watcher)
{
	watcher->staged.forwards_ipv4 = watcher->staged.forwards_ipv6 = false;

	const int rc = netlink_request(RTM_GETNETCONF, NLM_F_DUMP, &(struct netconfmsg){0},
				       sizeof(struct netconfmsg), on_netconf_entry, watcher);

	if (!rc) {
		watcher->facts.forwards_ipv4 = watcher->staged.forwards_ipv4;
		watcher->facts.forwards_ipv6 = watcher->staged.forwards_ipv6;
	}
	return rc;
}

/* Neighbours reveal guests that predate the monitor, or that never send. */

static int compare_bridge_entries(const void *a, const void *b)
{
	const struct bridge_entry *first = a, *second = b;

	return COMPARE(first->bridge, second->bridge) ?: memcmp(first->mac, second->mac, ETH_ALEN);
}

static int on_bridge_entry(const struct nlmsghdr *message, int, void *user)
{
	struct address_watcher *watcher = user;
	const struct ndmsg *header = mnl_nlmsg_get_payload(message);
	const struct netlink_attributes attributes =
		netlink_parse_message(message, sizeof(*header));
	struct bridge_entry entry = {.bridge = netlink_get_u32(attributes.items[NDA_MASTER]),
				     .port = (uint32_t)header->ndm_ifindex};

	if (!entry.bridge || !netlink_copy_value(attributes.items[NDA_LLADDR], entry.mac, ETH_ALEN))
		return 0;
	return VECTOR_PUSH(&watcher->bridge_entries, entry) ? 0 : -ENOMEM;
}

static const struct netdev *find_port(const struct address_watcher *watcher, uint32_t ifindex,
				      const uint8_t *mac)
{
	struct bridge_entry key = {.bridge = ifindex};

	memcpy(key.mac, mac, ETH_ALEN);

	const struct bridge_entry *entry = watcher->bridge_entries.count
						   ? bsearch(&key, watcher->bridge_entries.items,
							     watcher->bridge_entries.count,
							     sizeof(key), compare_bridge_entries)
						   : NULL;

	return netdev_table_find(watcher->facts.devices, entry ? entry->port : ifindex);
}

/* Takes the entry as evidence of a guest if it is in one of the `states`. */
static void apply_neighbour(struct address_watcher *watcher, const struct nlmsghdr *message,
			    uint16_t states)
{
	const struct ndmsg *header = mnl_nlmsg_get_payload(message);
	const struct netlink_attributes attributes =
		netlink_parse_message(message, sizeof(*header));
	struct ownership_facts *facts = &watcher->facts;
	struct guest_report report = {.address = parse_address(attributes.items[NDA_DST]),
				      .evidence = GUEST_ANNOUNCED};
	struct nda_cacheinfo ages = {0};

	if (header->ndm_family == AF_BRIDGE || !ip_address_is_ownable(&report.address))
		return;
	if (header->ndm_state & states & NUD_FAILED)
		return guest_table_remove_unreachable(
			&facts->guests, facts->devices, &report.address,
			(uint32_t)header->ndm_ifindex, watcher->now_ns);
	if (!(header->ndm_state & states) ||
	    !netlink_copy_value(attributes.items[NDA_LLADDR], report.mac, ETH_ALEN))
		return;

	const struct netdev *port = find_port(watcher, (uint32_t)header->ndm_ifindex, report.mac);

	if (!port || !port->is_guest_candidate)
		return;
	if (header->ndm_state & NUD_STALE)
		netlink_copy_value(attributes.items[NDA_CACHEINFO], &ages, sizeof(ages));
	report.ifindex = port->ifindex;
	report.time_ns = sub_saturate_u64(
		watcher->now_ns, ages.ndm_updated * (NS_PER_S / (uint64_t)sysconf(_SC_CLK_TCK)));
	guest_table_apply_report(&facts->guests, facts->devices, &report);
}

static int on_neighbour_entry(const struct nlmsghdr *message, int, void *user)
{
	apply_neighbour(user, message, NUD_REACHABLE | NUD_PERMANENT | NUD_STALE | NUD_DELAY);
	return 0;
}

static int dump_neighbours(struct address_watcher *watcher)
{
	int rc = netlink_request(RTM_GETNEIGH, NLM_F_DUMP, &(struct ndmsg){.ndm_family = AF_BRIDGE},
				 sizeof(struct ndmsg), on_bridge_entry, watcher);

	if (watcher->bridge_entries.count)
		qsort(watcher->bridge_entries.items, watcher->bridge_entries.count,
		      sizeof(struct bridge_entry), compare_bridge_entries);
	rc = rc
		     ?: netlink_request(RTM_GETNEIGH, NLM_F_DUMP, &(struct ndmsg){0},
					sizeof(struct ndmsg), on_neighbour_entry, watcher);
	VECTOR_FREE(&watcher->bridge_entries);
	return rc;
}

/* Updates */

static int on_notification(const struct nlmsghdr *message, int nsid, void *user)
{
	struct address_watcher *watcher = user;
	struct ownership_facts *facts = &watcher->facts;

	if (nsid != NETLINK_OWN_NAMESPACE && message->nlmsg_type == RTM_DELADDR) {
		const struct ip_address address = parse_local_address(message);

		guest_table_remove_in_namespace(&facts->guests, facts->devices, &address, nsid,
						watcher->now_ns);
	}
	if (nsid != NETLINK_OWN_NAMESPACE)
		return 0;
	switch (message->nlmsg_type) {
	case RTM_NEWADDR:
	case RTM_DELADDR:
		watcher->tables[TABLE_ADDRESSES].is_current = false;
		[[fallthrough]]; /* IPv4 routes go with their address, unannounced */
	case RTM_NEWROUTE:
	case RTM_DELROUTE:
		watcher->tables[TABLE_ROUTES].is_current = false;
		break;
	case RTM_NEWNETCONF:
		watcher->tables[TABLE_FORWARDING].is_current = false;
		break;
	case RTM_NEWNEIGH:
		apply_neighbour(watcher, message, NUD_REACHABLE | NUD_PERMANENT | NUD_FAILED);
		break;
	case RTM_DELNSID: /* a namespace loses its id before its addresses */
		guest_table_revalidate(&facts->guests, true, watcher->now_ns);
		break;
	default:
		break;
	}
	return 0;
}

static int receive_notifications(struct address_watcher *watcher, struct mnl_socket *socket)
{
	const int rc = netlink_receive(socket, on_notification, watcher);

	if (rc != -ENOBUFS)
		return rc;
	for (enum rtnl_table table = 0; table < TABLE_NEIGHBOURS; table++)
		watcher->tables[table].is_current = false;
	if (socket == watcher->address_socket)
		guest_table_revalidate(&watcher->facts.guests, false, watcher->now_ns);
	return 0;
}

/* A dump that a change interrupted is repeated in a later update. */
static int dump_tables(struct address_watcher *watcher)
{
	static int (*const dump[TABLE_COUNT])(struct address_watcher *) = {
		[TABLE_ADDRESSES] = dump_addresses,
		[TABLE_ROUTES] = dump_routes,
		[TABLE_FORWARDING] = dump_forwarding,
		[TABLE_NEIGHBOURS] = dump_neighbours,
	};

	for (enum rtnl_table table = 0; table < TABLE_COUNT; table++) {
		if (watcher->tables[table].is_current ||
		    watcher->now_ns < watcher->tables[table].next_dump_ns)
			continue;

		const uint64_t start_ns = clock_get_ns(CLOCK_THREAD_CPUTIME_ID);
		const int rc = dump[table](watcher);

		if (rc && rc != -EINTR)
			return rc;
		watcher->tables[table].is_current = !rc;
		watcher->tables[table].next_dump_ns =
			watcher->now_ns +
			DUMP_PAUSE_FACTOR * (clock_get_ns(CLOCK_THREAD_CPUTIME_ID) - start_ns);
		watcher->has_changed = true;
	}
	return 0;
}

static void publish_roles(struct address_watcher *watcher)
{
	struct port_assignment slots[PORT_ROLE_SLOTS] = {0};

	VECTOR_FOR_EACH (port, &watcher->derived.ports)
		slots[port->ifindex % PORT_ROLE_SLOTS] = *port;
	for (size_t slot = 0; slot < PORT_ROLE_SLOTS; slot++)
		atomic_store_explicit(&watcher->settings.roles->slots[slot], slots[slot],
				      memory_order_relaxed);
}

static int publish_ownership(struct address_watcher *watcher, struct trumpet_error *error)
{
	if (ownership_derive(&watcher->facts, &watcher->derived))
		return error_no_memory(error);
	publish_roles(watcher);

	const struct owned_addresses derived = watcher->derived, published = watcher->published;
	const size_t count = derived.addresses.count;

	if (watcher->has_published && count == published.addresses.count &&
	    (!count || !memcmp(derived.addresses.items, published.addresses.items,
			       count * sizeof(*derived.addresses.items))))
		return 0;
	watcher->published = derived;
	watcher->derived = published;
	watcher->has_published = true;
	return trumpet_set_addresses(watcher->settings.monitor, derived.addresses.items, count,
				     error);
}

static int report_netlink_failure(int rc, struct trumpet_error *error)
{
	return error_set(error, EIO, "cannot follow the host's addresses: %s", strerror(-rc));
}

int address_watcher_update(struct address_watcher *watcher, const struct netdev_table *devices,
			   struct trumpet_error *error)
{
	struct ownership_facts *facts = &watcher->facts;
	struct guest_report report;

	facts->devices = devices;
	watcher->now_ns = clock_get_ns(CLOCK_MONOTONIC);
	if (devices->generation != watcher->device_generation) {
		watcher->device_generation = devices->generation;
		watcher->tables[TABLE_ROUTES].is_current = false; /* routes go with their link */
		watcher->has_changed = true;
	}
	while (guest_detector_pop_report(watcher->settings.detector, &report))
		guest_table_apply_report(report.evidence == GUEST_EXPOSED ? &facts->exposed
									  : &facts->guests,
					 devices, &report);

	int rc = receive_notifications(watcher, watcher->address_socket)
			       ?: receive_notifications(watcher, watcher->route_socket)
			       ?: dump_tables(watcher);

	if (rc)
		return report_netlink_failure(rc, error);
	guest_table_expire(&facts->guests, devices, watcher->now_ns);
	guest_table_expire(&facts->exposed, devices, watcher->now_ns);
	if (watcher->has_changed || facts->guests.has_changed || facts->exposed.has_changed)
		rc = publish_ownership(watcher, error);
	watcher->has_changed = facts->guests.has_changed = facts->exposed.has_changed = false;
	guest_detector_mark_applied(watcher->settings.detector);
	return rc;
}

int address_watcher_open(const struct address_watcher_settings *settings,
			 struct address_watcher **opened, struct trumpet_error *error)
{
	static const int address_groups[] = {RTNLGRP_IPV4_IFADDR, RTNLGRP_IPV6_IFADDR, RTNLGRP_NSID,
					     0};
	static const int route_groups[] = {RTNLGRP_IPV4_ROUTE,	 RTNLGRP_IPV6_ROUTE,
					   RTNLGRP_IPV4_NETCONF, RTNLGRP_IPV6_NETCONF,
					   RTNLGRP_NEIGH,	 0};
	struct address_watcher *watcher = calloc(1, sizeof(*watcher));
	int is_enabled = true;

	if (!watcher)
		return error_no_memory(error);
	watcher->settings = *settings;
	watcher->facts.is_promiscuous = settings->is_promiscuous;

	const int rc = netlink_subscribe(address_groups, &watcher->address_socket)
			       ?: netlink_subscribe(route_groups, &watcher->route_socket);

	if (rc) {
		address_watcher_close(watcher);
		return report_netlink_failure(rc, error);
	}
	if (mnl_socket_setsockopt(watcher->address_socket, NETLINK_LISTEN_ALL_NSID, &is_enabled,
				  sizeof(is_enabled)))
		logger_printf(
			settings->logger, TRUMPET_LOG_WARNING,
			"without the capability CAP_NET_BROADCAST, an address that a container "
			"removes stays this host's for up to 2 minutes");
	monitor_exclude_overlay_addresses(settings->monitor);
	*opened = watcher;
	return 0;
}

void address_watcher_close(struct address_watcher *watcher)
{
	if (!watcher)
		return;
	if (watcher->address_socket)
		mnl_socket_close(watcher->address_socket);
	if (watcher->route_socket)
		mnl_socket_close(watcher->route_socket);
	guest_table_free(&watcher->facts.guests);
	guest_table_free(&watcher->facts.exposed);
	VECTOR_FREE(&watcher->facts.addresses);
	VECTOR_FREE(&watcher->facts.next_hops);
	VECTOR_FREE(&watcher->staged.addresses);
	VECTOR_FREE(&watcher->staged.next_hops);
	ownership_free(&watcher->published);
	ownership_free(&watcher->derived);
	free(watcher);
}
