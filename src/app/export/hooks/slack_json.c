#include "app/export/hooks/slack_json.h"

#include <jansson.h>

#include "util/buffer.h"

/* Slack rejects a text object of more than 3,000 characters. */
enum { MAX_TEXT_BYTES = 2900 };

/* Returns the text as a JSON string, cut at a character boundary if it is too long. */
static json_t *make_string(struct buffer *text)
{
	if (text->bytes.count > MAX_TEXT_BYTES) {
		text->bytes.count = MAX_TEXT_BYTES;
		while ((text->bytes.items[text->bytes.count] & 0xc0) == 0x80)
			text->bytes.count--;
		buffer_puts(text, "\u2026");
	}
	return text->failed ? NULL : json_string(buffer_cstr(text));
}

/* Slack parses mentions and links between `<` and `>`, unless these are escaped. */
static void put_escaped(struct buffer *out, const char *text)
{
	for (; *text; text++)
		if (strchr("&<>", *text))
			buffer_puts(out, *text == '&' ? "&amp;" : *text == '<' ? "&lt;" : "&gt;");
		else
			buffer_append(out, text, 1);
}

static const char *get_string(const json_t *incident, const char *name)
{
	return json_string_value(json_object_get(incident, name));
}

static void put_title(struct buffer *out, const json_t *incident)
{
	const char *summary = get_string(incident, "summary");
	const bool is_blind = !strcmp(get_string(incident, "kind") ?: "", "blind");

	buffer_printf(out, "#%.0f %s: %s%s%s",
		      json_number_value(json_object_get(incident, "incident")),
		      get_string(incident, "state") ?: "",
		      is_blind ? "blind" : get_string(incident, "event") ?: "", summary ? ": " : "",
		      summary ?: "");
}

static void put_details(struct buffer *out, const json_t *incident)
{
	const char *name, *description = get_string(incident, "description");
	json_t *value;

	buffer_printf(out, "%s%s%s", description ?: "", description ? "\n" : "",
		      get_string(incident, "closed") ?: get_string(incident, "opened") ?: "");
	json_object_foreach (json_object_get(incident, "labels"), name, value)
		buffer_printf(out, "  %s=%s", name, json_string_value(value) ?: "");
}

/* A `plain_text` object has no markup, mentions or emoji codes, whatever its text. */
static json_t *make_plain_section(struct buffer *text)
{
	return json_pack("{s:s,s:{s:s,s:o,s:b}}", "type", "section", "text", "type", "plain_text",
			 "text", make_string(text), "emoji", false);
}

static json_t *make_link_section(const char *url)
{
	SCOPED_BUFFER link = {0};

	buffer_puts(&link, "<");
	put_escaped(&link, url);
	buffer_puts(&link, "|Open the incident>");
	return json_pack("{s:s,s:{s:s,s:o,s:b}}", "type", "section", "text", "type", "mrkdwn",
			 "text", make_string(&link), "verbatim", true);
}

char *slack_json_format(const char *incident_json)
{
	json_t *incident = json_loads(incident_json, JSON_DECODE_INT_AS_REAL, NULL);
	const char *url = get_string(incident, "url");
	SCOPED_BUFFER title = {0}, details = {0}, fallback = {0};

	put_title(&title, incident);
	put_details(&details, incident);
	put_escaped(&fallback, buffer_cstr(&title));

	/* `text` is for push notifications, which show no blocks. */
	json_t *message = json_pack("{s:o,s:b,s:b,s:[oo]}", "text", make_string(&fallback),
				    "mrkdwn", false, "unfurl_links", false, "blocks",
				    make_plain_section(&title), make_plain_section(&details));
	const bool is_complete = incident && message &&
				 (!url || !json_array_append_new(json_object_get(message, "blocks"),
								 make_link_section(url)));
	char *body = is_complete ? json_dumps(message, JSON_COMPACT) : NULL;

	json_decref(message);
	json_decref(incident);
	return body;
}
