#include "guest_table.h"

/* A guest that only receives still answers ARP or NDP, about once a minute. */
constexpr uint64_t GUEST_TIMEOUT_NS = 120 * NS_PER_S;
/* An active guest is reported in every period of the detector. */
constexpr uint64_t REVALIDATION_TIMEOUT_NS = 3 * NS_PER_S;

/* The index of the first entry that does not sort before the key. */
static size_t find_lower_bound(const struct guest_table *table, uint64_t ifindex,
			       const struct ip_address *address)
{
	size_t low = 0, high = table->guests.count;

	while (low < high) {
		const size_t middle = low + (high - low) / 2;
		const struct guest_entry *guest = &table->guests.items[middle];

		if ((COMPARE(guest->ifindex, ifindex)
			     ?: ip_address_compare(&guest->address, address)) < 0)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

static size_t count_port_guests(const struct guest_table *table, uint64_t ifindex)
{
	const struct ip_address none = {0};

	return find_lower_bound(table, ifindex + 1, &none) -
	       find_lower_bound(table, ifindex, &none);
}

/* A new entry is marked as removed. NULL if there is no capacity for it. */
static struct guest_entry *get_or_insert_guest(struct guest_table *table,
					       const struct guest_report *report)
{
	const size_t index = find_lower_bound(table, report->ifindex, &report->address);
	const size_t count = table->guests.count;

	if (index < count && table->guests.items[index].ifindex == report->ifindex &&
	    !ip_address_compare(&table->guests.items[index].address, &report->address))
		return &table->guests.items[index];
	if (count == MAX_GUESTS ||
	    count_port_guests(table, report->ifindex) == MAX_GUESTS_PER_PORT ||
	    !VECTOR_RESERVE(&table->guests, count + 1))
		return NULL;

	struct guest_entry *guest = &table->guests.items[index];

	memmove(guest + 1, guest, (count - index) * sizeof(*guest));
	table->guests.count++;
	*guest = (struct guest_entry){report->ifindex, report->address, .is_removed = true};
	return guest;
}

static void remove_guest(struct guest_table *table, struct guest_entry *guest, uint64_t now_ns)
{
	table->has_changed |= !guest->is_removed;
	guest->is_removed = true;
	guest->seen_ns = now_ns;
	guest->expiry_ns = now_ns + REVALIDATION_TIMEOUT_NS;
}

static uint32_t find_master(const struct netdev_table *devices, uint32_t ifindex)
{
	const struct netdev *device = netdev_table_find(devices, ifindex);

	return device ? device->master : 0;
}

/* Another VLAN may reuse the address, so a guest that is still sending keeps it. */
static void expire_moved_guests(struct guest_table *table, const struct netdev_table *devices,
				const struct guest_report *report)
{
	const uint32_t master = find_master(devices, report->ifindex);

	for (size_t i = 0; i < table->guests.count; i++) {
		struct guest_entry *guest = &table->guests.items[i];

		if (!ip_address_compare(&guest->address, &report->address) &&
		    (guest->ifindex == report->ifindex ||
		     (master && master == find_master(devices, guest->ifindex))) &&
		    memcmp(guest->mac, report->mac, ETH_ALEN) != 0) {
			guest->expiry_ns =
				min_u64(guest->expiry_ns, guest->seen_ns + REVALIDATION_TIMEOUT_NS);
		}
	}
}

void guest_table_apply_report(struct guest_table *table, const struct netdev_table *devices,
			      const struct guest_report *report)
{
	if (report->evidence == GUEST_ELSEWHERE)
		return expire_moved_guests(table, devices, report);

	struct guest_entry *guest = get_or_insert_guest(table, report);

	if (!guest || (guest->is_removed && report->time_ns < guest->seen_ns))
		return;

	const bool is_same = !guest->is_removed && !memcmp(guest->mac, report->mac, ETH_ALEN);
	const bool is_announced =
		report->evidence == GUEST_ANNOUNCED || (is_same && guest->is_announced);

	table->has_changed |= !is_same || is_announced != guest->is_announced;
	memcpy(guest->mac, report->mac, ETH_ALEN);
	guest->is_announced = is_announced;
	guest->is_macvlan = report->is_macvlan;
	guest->is_removed = false;
	guest->seen_ns = max_u64(guest->seen_ns, report->time_ns);
	guest->expiry_ns = guest->seen_ns + GUEST_TIMEOUT_NS;
}

void guest_table_remove_in_namespace(struct guest_table *table, const struct netdev_table *devices,
				     const struct ip_address *address, int nsid, uint64_t now_ns)
{
	for (size_t i = 0; i < table->guests.count; i++) {
		struct guest_entry *guest = &table->guests.items[i];

		if (ip_address_compare(&guest->address, address))
			continue;

		const struct netdev *port = netdev_table_find(devices, guest->ifindex);

		if (guest->is_macvlan || (port && port->peer_nsid == nsid))
			remove_guest(table, guest, now_ns);
	}
}

void guest_table_remove_unreachable(struct guest_table *table, const struct netdev_table *devices,
				    const struct ip_address *address, uint32_t ifindex,
				    uint64_t now_ns)
{
	for (size_t i = 0; i < table->guests.count; i++) {
		struct guest_entry *guest = &table->guests.items[i];

		/* A macvlan never answers its own lower device. */
		if (!ip_address_compare(&guest->address, address) && !guest->is_macvlan &&
		    (guest->ifindex == ifindex || find_master(devices, guest->ifindex) == ifindex))
			remove_guest(table, guest, now_ns);
	}
}

void guest_table_revalidate(struct guest_table *table, bool only_macvlans, uint64_t now_ns)
{
	for (size_t i = 0; i < table->guests.count; i++) {
		struct guest_entry *guest = &table->guests.items[i];

		if (guest->is_macvlan || !only_macvlans)
			guest->expiry_ns =
				min_u64(guest->expiry_ns, now_ns + REVALIDATION_TIMEOUT_NS);
	}
}

void guest_table_expire(struct guest_table *table, const struct netdev_table *devices,
			uint64_t now_ns)
{
	size_t count = 0;

	for (size_t i = 0; i < table->guests.count; i++) {
		const struct guest_entry *guest = &table->guests.items[i];
		const struct netdev *port = netdev_table_find(devices, guest->ifindex);

		if (guest->expiry_ns > now_ns && port && port->has_carrier && !port->removed_ns)
			table->guests.items[count++] = *guest;
		else
			table->has_changed |= !guest->is_removed;
	}
	table->guests.count = count;
}

void guest_table_free(struct guest_table *table)
{
	VECTOR_FREE(&table->guests);
}
