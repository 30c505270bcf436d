#include "app/export/hooks/message.h"

#include <jansson.h>
#include <sodium.h>

#include "app/output/format.h"

struct hook_message *hook_message_new(const char *text)
{
	const size_t size = strlen(text) + 1;
	struct hook_message *message = malloc(sizeof(*message) + size);

	if (!message)
		return NULL;
	atomic_init(&message->reference_count, 1);
	message->size = size;
	memcpy(message->text, text, size);
	return message;
}

struct hook_message *hook_message_format(const struct trumpet_incident *incident,
					 const char *page_url)
{
	SCOPED_BUFFER json = {0}, description = {0}, url = {0};

	buffer_puts(&json, "{");
	format_incident_members(&json, incident, NULL);
	format_incident_description(&description, incident);
	jsonw_put_string(&json, "description", buffer_cstr(&description));
	if (page_url) {
		buffer_printf(&url, "%s#%s", page_url, UINT_TEXT(incident->id));
		jsonw_put_string(&json, "url", buffer_cstr(&url));
	}
	buffer_puts(&json, "}");
	json.failed |= description.failed || url.failed;

	const char *text = buffer_cstr(&json);
	struct hook_message *message = json.failed ? NULL : hook_message_new(text);

	return message;
}

struct hook_message *hook_message_as_closed(struct hook_message *message, uint64_t closed_ns)
{
	json_t *incident = json_loads(message->text, 0, NULL);
	struct hook_message *closed = NULL;
	char *text = NULL;

	if (!incident || json_object_get(incident, "closed")) {
		json_decref(incident);
		return hook_message_ref(message);
	}
	if (!json_object_set_new(incident, "state", json_string("closed")) &&
	    !json_object_set_new(incident, "closed", json_string(TIME_TEXT(closed_ns))) &&
	    (text = json_dumps(incident, JSON_COMPACT)))
		closed = hook_message_new(text);
	free(text);
	json_decref(incident);
	return closed;
}

struct hook_message *hook_message_ref(struct hook_message *message)
{
	message->reference_count++;
	return message;
}

void hook_message_unref(struct hook_message *message)
{
	if (message && --message->reference_count == 0)
		free(message);
}

bool hook_compute_subject(const struct trumpet_incident *incident, uint64_t *subject)
{
	static const uint8_t FIXED_KEY[crypto_shorthash_KEYBYTES];
	SCOPED_BUFFER name = {0};

	if (incident->blind) {
		buffer_printf(&name, "\n%s\n%s", incident->host, incident->cause);
	} else {
		buffer_puts(&name, incident->latest->event);
		format_firing_group_json(&name, incident->latest);
	}

	if (!name.failed)
		crypto_shorthash((uint8_t *)subject, (const uint8_t *)name.bytes.items,
				 name.bytes.count, FIXED_KEY);
	return !name.failed;
}
