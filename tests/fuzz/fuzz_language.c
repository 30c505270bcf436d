/* Any text gives an error with a position, or events that survive being printed and read again. */
#include "fuzz.h"

#include "language/literal.h"
#include "language/print.h"

static void require_same_meaning(const struct event_def *a, const struct event_def *b)
{
	REQUIRE(event_equal(a, b));
	REQUIRE(expr_equal(a->filter, b->filter) && expr_equal(a->guard, b->guard));
	REQUIRE(expr_equal(a->when, b->when) && a->value_count == b->value_count);
	for (uint32_t i = 0; i < a->value_count; i++)
		REQUIRE(!strcmp(a->value_names[i], b->value_names[i]) &&
			expr_equal(a->values[i], b->values[i]));
}

static void print_and_parse(const struct event_file *file)
{
	struct event_file reparsed;
	char *text;
	size_t size;
	FILE *out = open_memstream(&text, &size);

	event_file_print(out, file->events, file->count);
	fflush(out);
	REQUIRE(event_file_parse(text, size, "again", &reparsed, NULL) == 0);
	REQUIRE(reparsed.count == file->count);
	for (size_t i = 0; i < file->count; i++) {
		require_same_meaning(file->events[i], reparsed.events[i]);
		for (uint32_t j = 0; j < file->events[i]->value_count; j++)
			expr_print(out, file->events[i]->values[j]);
	}
	event_file_free(&reparsed);
	fclose(out);
	free(text);
}

static void instantiate_template(const struct event_def *template, bool ipv6)
{
	const struct trumpet_group group = {
		.fields = UINT8_MAX,
		.ip_version = ipv6 ? 6 : 4,
		.src_ip = {0xfe, 0x80},
		.src_length = 24,
		.dst_ip = {10, 0, 0, 1},
		.dst_length = ipv6 ? 128 : 32,
		.src_port = 80,
		.protocol = 6,
	};
	struct trumpet_error error;
	struct event_file instance;

	if (event_instantiate(template, "made.1", &(struct trumpet_firing){.group = group},
			      &instance, &error))
		REQUIRE(strstr(error.message, "could never fire") ||
			strstr(error.message, "which the group lacks"));
	event_file_free(&instance);
}

static void parse_as_literals(const char *data, size_t size)
{
	char *text = strndup(data, size);
	struct arena arena = {0};
	struct value_set set;
	uint64_t value;

	literal_parse_prefixes(text, &arena, &set, NULL);
	literal_parse_duration(text, &value, NULL);
	literal_parse_size(text, &value, NULL);
	arena_free(&arena);
	free(text);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct trumpet_error error;
	struct event_file file;

	parse_as_literals((const char *)data, size);
	if (event_file_parse((const char *)data, size, "f", &file, &error)) {
		REQUIRE(!strncmp(error.message, "f:", 2) && !strchr(error.message, '\n'));
		return 0;
	}
	print_and_parse(&file);
	for (size_t i = 0; i < file.count; i++)
		if (file.events[i]->is_template)
			instantiate_template(file.events[i], size % 2);
	event_file_free(&file);
	return 0;
}
