#include "app/export/hooks/config.h"

#include <curl/curl.h>
#include <errno.h>
#include <unistd.h>

#include "app/cli/reload.h"
#include "util/buffer.h"
#include "util/byte_order_mark.h"

#define ALERTMANAGER "alertmanager:"
#define SLACK "slack:"
enum { MAX_FILE_BYTES = 16 << 20 };

/* Settings */

static int read_definitions(const char *path, struct buffer *text, struct trumpet_error *error)
{
	const int rc = buffer_read_file(text, path, MAX_FILE_BYTES, error);

	if (!rc &&
	    (text->bytes.count > MAX_FILE_BYTES || strlen(text->bytes.items) < text->bytes.count))
		return error_set(error, EINVAL, "%s is not UTF-8 text of at most %d MiB", path,
				 MAX_FILE_BYTES >> 20);
	return rc;
}

static int add_definition(void *sources, const char *text, struct trumpet_error *error)
{
	return VECTOR_PUSH((hook_source_list *)sources, (struct hook_source){.text = text})
		       ? 0
		       : error_no_memory(error);
}

static int add_definition_file(void *sources, const char *path, struct trumpet_error *error)
{
	struct buffer text = {0};
	const int rc = read_definitions(path, &text, error);

	if (!rc &&
	    VECTOR_PUSH((hook_source_list *)sources, (struct hook_source){path, text.bytes.items}))
		return 0;
	buffer_free(&text);
	return rc ?: error_no_memory(error);
}

#define AT(member) offsetof(struct hook_settings, member)
const struct option_spec hook_options[] = {
	{"hook", 0, "NAME=TARGET",
	 "what `notify NAME` does: a program's path and arguments, an http(s) URL, "
	 "alertmanager:URL or slack:URL",
	 add_definition, AT(sources)},
	{"hooks", 0, "FILE", "read such definitions, one to a line", add_definition_file,
	 AT(sources)},
	{"blind-hook", 0, "NAME",
	 "send blind incidents to this hook; may be repeated\n(default: every Alertmanager hook)",
	 option_add_string, AT(blind_hooks)},
	{"hook-timeout", 0, "TIME", "for one attempt (default 10s)", option_set_duration,
	 AT(timeout_ns)},
	{"hook-memory", 0, "SIZE", "memory for one hook's notifications (default 256MiB)",
	 option_set_size, AT(memory_limit)},
	{"min-alert-duration", 0, "TIME",
	 "how long an alert fires at least (default: what\nAlertmanager's default timings need)",
	 option_set_duration, AT(min_alert_duration_ns)},
	{0},
};

/* Targets */

struct hook_target *hook_target_ref(struct hook_target *target)
{
	target->reference_count++;
	return target;
}

void hook_target_unref(struct hook_target *target)
{
	if (!target || --target->reference_count)
		return;
	if (target->program.we_wordv)
		wordfree(&target->program);
	free(target->url);
	free(target);
}

static bool has_prefix(const char *text, const char *prefix)
{
	return !strncasecmp(text, prefix, strlen(prefix));
}

static int parse_url(struct hook_target *target, const char *text, struct trumpet_error *error)
{
	const char *ignored_suffixes = target->is_alertmanager ? " \t/" : " \t";
	int size = (int)strlen(text);

	curl_global_init(CURL_GLOBAL_DEFAULT);
	while (strchr(ignored_suffixes, text[size - 1]))
		size--;
	if (asprintf(&target->url, "%.*s%s", size, text,
		     target->is_alertmanager ? "/api/v2/alerts" : "") >= 0)
		return 0;
	target->url = NULL;
	return error_no_memory(error);
}

static int parse_target(struct hook_target *target, const char *text, struct trumpet_error *error)
{
	target->is_alertmanager = has_prefix(text, ALERTMANAGER);
	target->is_slack = has_prefix(text, SLACK);

	const char *prefix = target->is_alertmanager ? ALERTMANAGER : target->is_slack ? SLACK : "";

	text += strlen(prefix);
	if (has_prefix(text, "http://") || has_prefix(text, "https://"))
		return parse_url(target, text, error);
	if (*prefix)
		return error_set(error, EINVAL, "hook %s: an http(s) URL must follow '%s'",
				 target->name, prefix);
	if (wordexp(text, &target->program, WRDE_NOCMD) || !target->program.we_wordc)
		return error_set(
			error, EINVAL,
			"hook %s: give a program and its arguments, without shell operators",
			target->name);
	if (access(target->program.we_wordv[0], X_OK))
		return error_set(error, EINVAL, "hook %s: cannot run %s: %m", target->name,
				 target->program.we_wordv[0]);
	return 0;
}

/* Configurations */

struct hook_target *hook_config_find(const struct hook_config *config, const char *name)
{
	for (size_t i = 0; i < config->targets.count; i++)
		if (!strcmp(config->targets.items[i]->name, name))
			return config->targets.items[i];
	return NULL;
}

static int parse_definition(struct hook_config *config, const char *definition,
			    struct trumpet_error *error)
{
	const char *equals = strchr(definition, '=');
	const size_t size = strcspn(definition, "= \t");

	if (!equals || !size || definition + size + strspn(definition + size, " \t") != equals)
		return error_set(error, EINVAL, "a hook is defined as NAME=PROGRAM or NAME=URL");

	struct hook_target *target = calloc(1, sizeof(*target) + size + 1);

	if (!target || !VECTOR_PUSH(&config->targets, hook_target_ref(target))) {
		free(target);
		return error_no_memory(error);
	}
	memcpy(target->name, definition, size);
	if (hook_config_find(config, target->name) != target)
		return error_set(error, EINVAL, "hook %s is defined twice", target->name);
	return parse_target(target, equals + 1 + strspn(equals + 1, " \t"), error);
}

static int parse_source(struct hook_config *config, const struct hook_source *source,
			bool is_reload, struct trumpet_error *error)
{
	SCOPED_BUFFER text = {0};
	int rc = 0;

	if (!source->path)
		return parse_definition(config, source->text, error);
	if (is_reload && reload_can_reread(source->path))
		rc = read_definitions(source->path, &text, error);
	else
		buffer_append(&text, source->text, strlen(source->text) + 1);
	for (char *rest = text.bytes.items, *line; !rc && (line = strsep(&rest, "\r\n"));) {
		line += count_leading_blanks(line, " \t");
		if (*line && *line != '#')
			rc = parse_definition(config, line, error);
	}
	return text.failed ? error_no_memory(error) : rc;
}

static int select_blind_hooks(struct hook_config *config, const string_list *names,
			      struct trumpet_error *error)
{
	for (size_t i = 0; !names->count && i < config->targets.count; i++)
		config->targets.items[i]->receives_blind =
			config->targets.items[i]->is_alertmanager;
	for (size_t i = 0; i < names->count; i++) {
		struct hook_target *target = hook_config_find(config, names->items[i]);

		if (!target)
			return error_set(error, EINVAL,
					 "--blind-hook names `%s`, but no --hook has that name",
					 names->items[i]);
		target->receives_blind = true;
	}
	return 0;
}

int hook_config_build(const struct hook_settings *settings, bool is_reload,
		      struct hook_config *config, struct trumpet_error *error)
{
	int rc = 0;

	for (size_t i = 0; !rc && i < settings->sources.count; i++)
		rc = parse_source(config, &settings->sources.items[i], is_reload, error);
	if (rc || (rc = select_blind_hooks(config, &settings->blind_hooks, error)))
		hook_config_free(config);
	return rc;
}

void hook_config_free(struct hook_config *config)
{
	for (size_t i = 0; i < config->targets.count; i++)
		hook_target_unref(config->targets.items[i]);
	VECTOR_FREE(&config->targets);
}

int hook_config_check_event(const struct hook_config *config, const struct event_def *event,
			    struct trumpet_error *error)
{
	for (uint32_t i = 0; i < event->action_count; i++) {
		const struct event_action *action = &event->actions[i];

		if ((action->kind == ACTION_NOTIFY || action->kind == ACTION_NOTIFY_CLOSE) &&
		    !hook_config_find(config, action->name))
			return error_set(error, EINVAL,
					 "`%s` notifies `%s`, but no --hook has that name",
					 event->name, action->name);
	}
	return 0;
}
