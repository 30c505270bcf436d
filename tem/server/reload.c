/* Reloads the controller's hooks, key, inventory and HTTP credentials, on SIGHUP. */
#include "server/server.h"

#include "server/loop.h"

/* Fails if `config` lacks a hook that an event uses, unless the current hooks lack it too. */
static int check_events(struct server *server, const struct hook_config *config,
			struct trumpet_error *error)
{
	for (size_t i = 0; i < server->catalog.entries.capacity; i++) {
		const struct catalog_entry *entry = server->catalog.entries.slots[i].item;
		const int rc = entry ? hook_config_check_event(config, entry->event, error) : 0;

		if (rc && hooks_check_event(server->hooks, entry->event, NULL) == 0)
			return rc;
	}
	return 0;
}

int server_reload(void *user, struct trumpet_error *error)
{
	struct server *server = user;
	struct hook_config config = {0};
	struct auth_key key;
	struct inventory *inventory = NULL;
	struct http_credentials *credentials;
	int rc = http_read_credentials(&credentials, error)
			 ?: state_read_key(&server->state, &key, error)
			 ?: hook_config_build(&server->settings->hooks, true, &config, error) ?: inventory_sources_reread_file(server, &inventory, error);

	if (!rc) {
		pthread_mutex_lock(&server->change_lock);
		rc = check_events(server, &config, error)
			     ?: hooks_swap_config(server->hooks, &config, error);
		pthread_mutex_unlock(&server->change_lock);
	}
	if (!rc) {
		server_lock(server);
		controller_set_key(server->controller, &key);
		server_unlock(server);
		loop_wake();
	}
	if (!rc)
		inventory_sources_set_file(server, inventory);
	inventory_unref(inventory);
	http_finish_reload(credentials, !rc);
	hook_config_free(&config);
	explicit_bzero(&key, sizeof(key));
	return rc;
}
