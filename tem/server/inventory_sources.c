#include <errno.h>

#include "app/export/prometheus.h"
#include "kubernetes/watcher.h"
#include "server/loop.h"
#include "server/server.h"
#include "util/thread.h"

const struct option_spec kubernetes_options[] = {
	{"kubernetes", 0, NULL, "fill the inventory from a Kubernetes cluster", option_set_flag,
	 offsetof(struct inventory_settings, uses_kubernetes)},
	{"kubeconfig", 0, "FILE", "how to reach it (default: the pod's service account)",
	 option_set_string, offsetof(struct inventory_settings, kubeconfig_path)},
	{0},
};

static bool merge_prefix(void *user, const struct inventory_prefix *prefix,
			 const struct attribute_set *)
{
	struct inventory_sources *sources = user;
	struct attribute_builder builder = {0};
	const struct attribute_set *set;

	attribute_builder_put_all(&builder, inventory_get(sources->cluster, prefix));
	attribute_builder_put_all(&builder, inventory_get(sources->file, prefix));
	if (attribute_builder_finish(&builder, &set) ||
	    inventory_set(&sources->merged, prefix, set))
		sources->is_merge_incomplete = true;
	attribute_set_unref(set);
	return true;
}

/* Brings `merged` up to date after one source has changed from `previous` to `latest`. */
static void merge_sources(struct inventory_sources *sources, const struct inventory *previous,
			  const struct inventory *latest)
{
	if (!sources->file || !sources->cluster || sources->is_merge_incomplete) {
		inventory_assign(&sources->merged, sources->file ?: sources->cluster);
		sources->is_merge_incomplete = false;
		previous = NULL;
		latest = sources->file ? sources->cluster : NULL;
	}
	inventory_visit_changes(previous, latest, &(struct inventory_cursor){0}, merge_prefix,
				sources);
}

static void replace_source(struct server *server, struct inventory **source,
			   const struct inventory *latest)
{
	struct inventory_sources *sources = &server->inventory;

	LOCK_GUARD(&sources->mutex);
	struct inventory *previous = *source;

	*source = inventory_ref(latest);
	merge_sources(sources, previous, latest);
	if (sources->is_merge_incomplete)
		logger_printf(server->logger, TRUMPET_LOG_ERROR,
			      "there is too little memory for the inventory's changes");
	server_lock(server);
	sources->is_awaited &= source != &sources->cluster;
	inventory_assign(&sources->current, sources->merged);
	if (!sources->is_awaited)
		controller_set_inventory(server->controller, sources->current);
	server_unlock(server);
	loop_wake();
	inventory_unref(previous);
}

static void on_cluster_changed(void *user, const struct inventory *inventory)
{
	struct server *server = user;

	replace_source(server, &server->inventory.cluster, inventory);
}

int inventory_sources_open(struct server *server, struct trumpet_error *error)
{
	const struct inventory_settings *settings = &server->settings->inventory;
	const struct kube_watcher_settings watcher = {settings->kubeconfig_path, server->logger,
						      on_cluster_changed, server};
	struct inventory_sources *sources = &server->inventory;

	if (settings->kubeconfig_path && !settings->uses_kubernetes)
		return error_set(error, EINVAL, "--kubeconfig needs --kubernetes");
	pthread_mutex_init(&sources->mutex, NULL);
	sources->is_awaited = settings->uses_kubernetes;

	const int rc =
		(settings->uses_kubernetes ? kube_watcher_new(&watcher, &sources->watcher, error)
					   : 0)
			?: inventory_file_read(settings->path, &sources->file, error);

	inventory_assign(&sources->merged, sources->file);
	inventory_assign(&sources->current, sources->file);
	return rc;
}

int inventory_sources_start(struct server *server, struct trumpet_error *error)
{
	return server->inventory.watcher ? kube_watcher_start(server->inventory.watcher, error) : 0;
}

void inventory_sources_close(struct server *server)
{
	struct inventory_sources *sources = &server->inventory;

	kube_watcher_free(sources->watcher);
	sources->watcher = NULL;
	inventory_assign(&sources->file, NULL);
	inventory_assign(&sources->cluster, NULL);
	inventory_assign(&sources->merged, NULL);
	inventory_assign(&sources->current, NULL);
}

int inventory_sources_reread_file(const struct server *server, struct inventory **inventory,
				  struct trumpet_error *error)
{
	return inventory_file_reread(server->settings->inventory.path, server->inventory.file,
				     inventory, error);
}

void inventory_sources_set_file(struct server *server, const struct inventory *inventory)
{
	replace_source(server, &server->inventory.file, inventory);
}

void inventory_sources_align(void *user, struct inventory_alignment *alignment)
{
	const struct map *entries = &((struct server *)user)->catalog.entries;

	for (size_t i = 0; i < entries->capacity; i++) {
		const struct catalog_entry *entry = entries->slots[i].item;

		if (entry && entry->event && !entry->event->is_template)
			inventory_alignment_add(alignment, entry->event);
	}
}

bool inventory_sources_check_event(struct server *server, const struct event_def *event,
				   struct logger logger)
{
	if (!event->attributes)
		return true;
	server_lock(server);
	const bool is_awaited = server->inventory.is_awaited;
	struct inventory *inventory = inventory_ref(server->inventory.current);
	server_unlock(server);

	const bool is_valid = is_awaited || inventory_check_event(inventory, event, logger);

	inventory_unref(inventory);
	return is_valid;
}

void inventory_sources_put_metrics(struct server *server, struct buffer *out)
{
	server_lock(server);
	const size_t prefix_count = inventory_count_prefixes(server->inventory.current);
	server_unlock(server);

	prom_put_scalar(out, "inventory_prefixes", "prefixes in the inventory",
			(double)prefix_count);
	if (server->inventory.watcher)
		prom_put_scalar(out, "kubernetes_up",
				"1 while every Kubernetes resource is being watched",
				kube_watcher_is_current(server->inventory.watcher));
}
