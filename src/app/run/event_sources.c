#include "app/run/event_sources.h"

#include <errno.h>
#include <stdio.h>

#include "app/cli/reload.h"
#include "util/buffer.h"
#include "util/byte_order_mark.h"

/* A NULL `path` is standard input. */
static int read_file(const char *path, struct buffer *out, struct trumpet_error *error)
{
	const char *name = path ?: "standard input";
	const int rc = buffer_read_file(out, path, EVENT_FILE_MAX_BYTES, error);

	if (rc)
		return rc;
	if (is_utf16(out->bytes.items, out->bytes.count))
		return error_set(error, EINVAL, "%s is in UTF-16; save it as UTF-8", name);
	if (memchr(out->bytes.items, 0, out->bytes.count))
		return error_set(error, EINVAL,
				 "%s is not UTF-8 text, as events must be: it has a zero byte",
				 name);
	if (out->bytes.count > EVENT_FILE_MAX_BYTES)
		return error_set(error, EINVAL,
				 "%s is larger than %d MiB, the limit for an event file", name,
				 EVENT_FILE_MAX_BYTES >> 20);
	return 0;
}

int event_sources_add_file(void *field, const char *path, struct trumpet_error *error)
{
	struct event_sources *sources = field;
	const bool is_stdin = !strcmp(path, "-");
	struct buffer text = {0};
	const int rc = read_file(is_stdin ? NULL : path, &text, error);
	const struct event_source source = {text.bytes.items, text.bytes.count,
					    is_stdin ? "standard input" : path, !is_stdin, true};

	sources->has_read_stdin |= is_stdin;
	if (!rc && VECTOR_PUSH(&sources->list, source))
		return 0;
	buffer_free(&text);
	return rc ?: error_no_memory(error);
}

static int add_text(void *field, const char *text, struct trumpet_error *error)
{
	struct event_sources *sources = field;
	struct event_source source = {text, strlen(text), .origin = "-E"};

	if (sources->text_count++ &&
	    asprintf((char **)&source.origin, "-E#%u", sources->text_count) < 0)
		return error_no_memory(error);
	return VECTOR_PUSH(&sources->list, source) ? 0 : error_no_memory(error);
}

const struct option_spec event_options[] = {
	{"events", 'e', "FILE", "read events from a file; may be repeated", event_sources_add_file,
	 0},
	{"event-text", 'E', "TEXT", "take events from this text; may be repeated", add_text, 0},
	{0},
};

static int parse_source(const struct event_source *source, bool is_reload, struct logger logger,
			struct event_file *file, struct trumpet_error *error)
{
	const bool is_regular_file = source->is_file && reload_can_reread(source->origin);
	const struct event_parse_options options = {logger, .reads_files = true,
						    .path = is_regular_file ? source->origin : NULL,
						    .is_user_input = true};

	if (!is_reload || !is_regular_file)
		return event_file_parse_with_options(source->text, source->size, source->origin,
						     options, file, error);

	SCOPED_BUFFER text = {0};
	return read_file(source->origin, &text, error)
		       ?: event_file_parse_with_options(buffer_cstr(&text), text.bytes.count,
							source->origin, options, file, error);
}

static int replace_text(struct event_source *source, const struct event_file *file,
			struct trumpet_error *error)
{
	char *text = NULL;
	size_t size = 0;
	FILE *out = open_memstream(&text, &size);

	if (!out)
		return error_no_memory(error);
	event_file_print(out, file->events, file->count);
	if (ferror(out) | fclose(out)) {
		free(text);
		return error_no_memory(error);
	}
	if (source->owns_text)
		free((char *)source->text);
	source->text = text;
	source->size = size;
	source->owns_text = true;
	return 0;
}

int event_sources_replace(struct event_sources *sources, const struct event_def *event,
			  struct trumpet_error *error)
{
	for (; sources->list.count > 1; sources->list.count--)
		if (sources->list.items[sources->list.count - 1].owns_text)
			free((char *)sources->list.items[sources->list.count - 1].text);
	sources->list.items[0].is_file = false;
	return replace_text(sources->list.items, &(struct event_file){.events = &event, .count = 1},
			    error);
}

int event_sources_resolve(struct event_sources *sources, struct trumpet_error *error)
{
	int rc = 0;

	for (size_t i = 0; !rc && i < sources->list.count; i++) {
		struct event_source *source = &sources->list.items[i];
		struct event_file file = {0};

		rc = parse_source(source, false, (struct logger){.on_log = cli_log}, &file, error);
		if (!rc && file.has_read_files)
			rc = replace_text(source, &file, error);
		event_file_free(&file);
	}
	return rc;
}

static int add_event(struct event_set *events, string_list *origins, const struct event_def *event,
		     const char *origin, struct trumpet_error *error)
{
	const struct event_def *earlier = event_set_find(events, event->name);

	for (size_t i = 0; earlier && i < origins->count; i++)
		if (events->list.items[i] == earlier)
			return error_set(error, EINVAL, "%s: '%s' is already defined in %s", origin,
					 event->name, origins->items[i]);
	return event_set_add(events, event) && VECTOR_PUSH(origins, origin)
		       ? 0
		       : error_no_memory(error);
}

int event_sources_parse(const struct event_sources *sources, bool is_reload,
			struct event_set *events, struct trumpet_error *error)
{
	const struct logger logger =
		sources->logger.on_log ? sources->logger : (struct logger){.on_log = cli_log};
	string_list origins = {0}; /* of each event */
	int rc = 0;

	for (size_t i = 0; !rc && i < sources->list.count; i++) {
		const struct event_source *source = &sources->list.items[i];
		struct event_file file = {0};

		rc = parse_source(source, is_reload, logger, &file, error);
		for (size_t j = 0; !rc && j < file.count; j++)
			rc = add_event(events, &origins, file.events[j], source->origin, error);
		event_file_free(&file);
	}
	VECTOR_FREE(&origins);
	return rc;
}
