#include "netdev_watcher.h"

#include <errno.h>
#include <poll.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "netlink.h"
#include "util/clock.h"
#include "util/thread.h"

enum { MAX_DUMP_ATTEMPTS = 1000 };

struct netdev_watcher {
	struct netdev_watcher_settings settings;
	struct mnl_socket *socket;
	int stop_eventfd;
	pthread_t thread;
	bool has_thread;

	VECTOR(struct netdev) devices; /* as netlink describes them */

	pthread_mutex_t table_lock; /* held to copy a table, or to free one */
	struct netdev_table *_Atomic table;
	atomic_bool is_updating; /* a notification may have left the socket and not be in `table` */
	_Atomic uint64_t complete_until_ns, gap_until_ns;
	atomic_int rc;
	_Atomic uint64_t reader_generation, reader_processed_ns;
};

/* Devices */

static struct netdev *find_device(struct netdev_watcher *watcher, uint32_t ifindex)
{
	for (size_t i = 0; i < watcher->devices.count; i++)
		if (watcher->devices.items[i].ifindex == ifindex)
			return &watcher->devices.items[i];
	return NULL;
}

static void update_device(struct netdev *device, struct netdev update, uint64_t time_ns)
{
	if ((device->master && !update.master) ||
	    (netdev_is_watched(device) && !netdev_is_watched(&update))) {
		update.changed_ns = time_ns;
		update.former_master = device->master;
		update.former_pattern_index = device->pattern_index;
	} else {
		update.changed_ns = device->changed_ns;
		update.former_master = device->former_master;
		update.former_pattern_index = device->former_pattern_index;
	}
	*device = update;
}

static int on_link_message(const struct nlmsghdr *message, int, void *user)
{
	struct netdev_watcher *watcher = user;
	struct netdev update;

	if ((message->nlmsg_type != RTM_NEWLINK && message->nlmsg_type != RTM_DELLINK) ||
	    !netdev_parse(message, watcher->settings.patterns, &update))
		return 0;

	struct netdev *device = find_device(watcher, update.ifindex);

	if (message->nlmsg_type == RTM_DELLINK) {
		if (device)
			device->removed_ns = clock_get_ns(CLOCK_MONOTONIC);
	} else if (device) {
		update_device(device, update, clock_get_ns(CLOCK_MONOTONIC));
	} else if (!VECTOR_PUSH(&watcher->devices, update)) {
		return -ENOMEM;
	}
	return 0;
}

static int dump_devices(struct netdev_watcher *watcher)
{
	int rc = -EINTR;

	for (int attempt = 0; rc == -EINTR && attempt < MAX_DUMP_ATTEMPTS; attempt++) {
		const uint64_t now_ns = clock_get_ns(CLOCK_MONOTONIC);

		for (size_t i = 0; i < watcher->devices.count; i++)
			if (!watcher->devices.items[i].removed_ns)
				watcher->devices.items[i].removed_ns = now_ns;
		rc = netlink_request(RTM_GETLINK, NLM_F_DUMP, &(struct ifinfomsg){0},
				     sizeof(struct ifinfomsg), on_link_message, watcher);
	}
	return rc;
}

static void prune_devices(struct netdev_watcher *watcher)
{
	const uint64_t processed_ns = atomic_load(&watcher->reader_processed_ns);
	size_t count = 0;

	for (size_t i = 0; i < watcher->devices.count; i++) {
		const struct netdev *device = &watcher->devices.items[i];

		if (!device->removed_ns || device->removed_ns + NS_PER_S > processed_ns)
			watcher->devices.items[count++] = *device;
	}
	watcher->devices.count = count;
}

/* Policies */

/* Whether skb_iif alone gives the path of every packet that crosses the device. */
static bool is_standalone(const struct netdev_table *table, const struct netdev *device)
{
	return netdev_is_boundary(device) && !device->master && !device->vrf &&
	       !device->has_upper && !table->has_tunnels;
}

/* Whether the command line can only ever select one device, and that one is standalone. */
static bool has_single_standalone(const struct netdev_watcher *watcher,
				  const struct netdev_table *table)
{
	const string_list *patterns = watcher->settings.patterns;

	if (patterns->count > 1 || netdev_is_pattern(patterns->items[0]))
		return false;
	for (const struct netdev *device = table->devices; device < table->devices + table->count;
	     device++)
		if (netdev_is_watched(device) && !is_standalone(table, device) &&
		    device->kind != NETDEV_LOOPBACK)
			return false;
	return true;
}

/*
 * Returns the classes of frames that need not be captured. An unwatched interface matters where it
 * may lie between two watched ones. One that is down is captured, since it may be renamed and
 * brought up before the watcher reads either change.
 */
static uint32_t choose_policy(const struct netdev_watcher *watcher,
			      const struct netdev_table *table, const struct netdev *device)
{
	if (device->kind == NETDEV_LOOPBACK) /* its ingress repeats its egress */
		return netdev_is_watched(device) ? CAPTURE_INGRESS : CAPTURE_ALL;
	if (netdev_is_watched(device) || !device->is_up || device->removed_ns)
		return 0;
	if (table->has_single_standalone && !watcher->settings.derives_ownership)
		return CAPTURE_ALL;
	if (!is_standalone(table, device))
		return 0;
	if (!watcher->settings.derives_ownership)
		return CAPTURE_ALL & ~CAPTURE_INGRESS_MULTICAST;
	return CAPTURE_EGRESS_LOCAL | (device->is_guest_candidate ? 0 : CAPTURE_INGRESS_UNICAST);
}

/* Veths and taps have no receive filter. `any` leaves every device as it is, as tcpdump does. */
static bool needs_promiscuous_mode(const struct netdev_watcher *watcher,
				   const struct netdev *device)
{
	return device && watcher->settings.is_promiscuous && netdev_is_watched(device) &&
	       !device->removed_ns && device->is_ethernet && device->kind != NETDEV_VETH &&
	       device->kind != NETDEV_TAP && device->kind != NETDEV_LOOPBACK &&
	       strcmp(watcher->settings.patterns->items[device->pattern_index], "any") != 0;
}

/* Returns whether frames of a watched interface may have been missed since `previous`. */
static bool configure_capture(struct netdev_watcher *watcher, const struct netdev_table *table,
			      const struct netdev_table *previous)
{
	struct iface_capture *capture = watcher->settings.capture;
	bool has_gap = false;

	for (const struct netdev *device = table->devices; device < table->devices + table->count;
	     device++) {
		const struct netdev *before =
			previous ? netdev_table_find(previous, device->ifindex) : NULL;
		const bool is_promiscuous = needs_promiscuous_mode(watcher, device);

		iface_capture_set_policy(capture, device->ifindex,
					 choose_policy(watcher, table, device));
		has_gap |= netdev_is_watched(device) && before && before->is_up &&
			   !netdev_is_watched(before);
		if (is_promiscuous == needs_promiscuous_mode(watcher, before))
			continue;

		const int rc =
			iface_capture_set_promiscuous(capture, device->ifindex, is_promiscuous);

		if (rc && rc != -ENODEV && is_promiscuous)
			logger_printf(watcher->settings.logger, TRUMPET_LOG_WARNING,
				      "cannot make %s promiscuous: %s", device->name,
				      strerror(-rc));
		has_gap |= is_promiscuous && device->is_up;
	}
	return has_gap && previous;
}

/* Tables */

static void free_tables(struct netdev_table *table)
{
	for (struct netdev_table *older; table; table = older) {
		older = table->older;
		for (uint32_t i = 0; i < table->count; i++)
			trumpet_interface_close(table->devices[i].interface);
		free(table);
	}
}

static int publish_table(struct netdev_watcher *watcher)
{
	struct netdev_table *previous = atomic_load(&watcher->table);

	prune_devices(watcher);

	struct netdev_table *table =
		netdev_table_build(watcher->devices.items, watcher->devices.count);

	if (!table)
		return -ENOMEM;
	for (uint32_t i = 0; i < table->count; i++)
		table->devices[i].interface = trumpet_interface_open(table->devices[i].name);
	table->older = previous;
	table->has_single_standalone = has_single_standalone(watcher, table);
	table->generation = previous ? previous->generation + 1 : 1;
	if (configure_capture(watcher, table, previous))
		atomic_store(&watcher->gap_until_ns, clock_get_ns(CLOCK_MONOTONIC));

	pthread_mutex_lock(&watcher->table_lock);
	atomic_store(&watcher->table, table);
	while (table->older && table->generation > atomic_load(&watcher->reader_generation))
		table = table->older;
	free_tables(table->older);
	table->older = NULL;
	pthread_mutex_unlock(&watcher->table_lock);
	return 0;
}

static int apply_notifications(struct netdev_watcher *watcher)
{
	const uint64_t start_ns = clock_get_ns(CLOCK_MONOTONIC);

	atomic_store(&watcher->is_updating, true);

	int rc = netlink_receive(watcher->socket, on_link_message, watcher);

	if (rc == -ENOBUFS)
		rc = dump_devices(watcher);
	rc = rc ?: publish_table(watcher);
	if (!rc) {
		atomic_store(&watcher->complete_until_ns, start_ns);
		atomic_store(&watcher->is_updating, false);
	}
	return rc;
}

static void *run_watcher(void *argument)
{
	struct netdev_watcher *watcher = argument;
	struct pollfd events[] = {{.fd = watcher->stop_eventfd, .events = POLLIN},
				  {.fd = mnl_socket_get_fd(watcher->socket), .events = POLLIN}};
	int rc = 0;

	while (!rc && !events[0].revents)
		if (poll(events, ARRAY_SIZE(events), -1) > 0 && events[1].revents)
			rc = apply_notifications(watcher);
	atomic_store(&watcher->rc, rc);
	return NULL;
}

static int start_watcher(struct netdev_watcher *watcher)
{
	watcher->stop_eventfd = eventfd(0, EFD_CLOEXEC);

	int rc = watcher->stop_eventfd < 0
			 ? -errno
			 : netlink_subscribe((const int[]){RTNLGRP_LINK, 0}, &watcher->socket);

	rc = rc ?: dump_devices(watcher) ?: publish_table(watcher);
	rc = rc ?: thread_start(&watcher->thread, "trumpet-links", run_watcher, watcher, NULL);
	watcher->has_thread = !rc;
	return rc;
}

int netdev_watcher_open(const struct netdev_watcher_settings *settings,
			struct netdev_watcher **opened, struct trumpet_error *error)
{
	struct netdev_watcher *watcher = malloc(sizeof(*watcher));

	if (!watcher)
		return error_no_memory(error);
	*watcher = (struct netdev_watcher){
		.settings = *settings, .stop_eventfd = -1, .table_lock = PTHREAD_MUTEX_INITIALIZER};

	const int rc = start_watcher(watcher);

	if (rc) {
		netdev_watcher_close(watcher);
		return error_set(error, EIO, "cannot list the interfaces: %s", strerror(-rc));
	}
	*opened = watcher;
	return 0;
}

void netdev_watcher_close(struct netdev_watcher *watcher)
{
	if (!watcher)
		return;
	if (watcher->has_thread) {
		eventfd_write(watcher->stop_eventfd, 1);
		pthread_join(watcher->thread, NULL);
	}
	if (watcher->stop_eventfd >= 0)
		close(watcher->stop_eventfd);
	if (watcher->socket)
		mnl_socket_close(watcher->socket);
	free_tables(atomic_load(&watcher->table));
	VECTOR_FREE(&watcher->devices);
	pthread_mutex_destroy(&watcher->table_lock);
	free(watcher);
}

struct netdev_view netdev_watcher_get_view(struct netdev_watcher *watcher, uint64_t now_ns,
					   uint64_t processed_ns)
{
	struct pollfd event = {.fd = mnl_socket_get_fd(watcher->socket), .events = POLLIN};
	/* In this order, a notification from before now_ns is seen in one place or the other. */
	const bool is_current = !poll(&event, 1, 0) && !atomic_load(&watcher->is_updating);
	struct netdev_view view = {
		.complete_until_ns = is_current ? now_ns : atomic_load(&watcher->complete_until_ns),
		.rc = atomic_load(&watcher->rc)};

	view.table = atomic_load(&watcher->table);
	view.gap_until_ns = atomic_load(&watcher->gap_until_ns);
	atomic_store(&watcher->reader_generation, view.table->generation);
	atomic_store(&watcher->reader_processed_ns, processed_ns);
	return view;
}

int netdev_watcher_update_copy(struct netdev_watcher *watcher, struct netdev_table **copy)
{
	pthread_mutex_lock(&watcher->table_lock);

	const struct netdev_table *table = atomic_load(&watcher->table);
	struct netdev_table *current = *copy && (*copy)->generation == table->generation
					       ? *copy
					       : netdev_table_build(table->devices, table->count);

	if (current && current != *copy) {
		current->generation = table->generation;
		free(*copy);
		*copy = current;
	}
	pthread_mutex_unlock(&watcher->table_lock);
	return current ? 0 : -ENOMEM;
}
