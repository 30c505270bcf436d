#include "web/api_json.h"

#include <errno.h>
#include <inttypes.h>
#include <jansson.h>
#include <sodium.h>

#include "app/cli/timestamp.h"
#include "app/output/json_writer.h"

/* A result keeps the bytes that the command wrote, since parsing would round its numbers. */
#define RESULT_PREFIX "{\"result\":"

enum { MAX_ARGUMENTS = 200000, MAX_OPTIONS = 1000, DATA_BYTES_PER_LINE = 48 << 10 };

static const char *const error_names[MESSAGE_KINDS] = {
	[MESSAGE_FAILURE] = "failure",
	[MESSAGE_USAGE_ERROR] = "usage",
	[MESSAGE_FORBIDDEN] = "forbidden",
};

/* Requests */

static bool has_same_name(const char *option, const char *other)
{
	const size_t size = strcspn(option, "=");

	return strcspn(other, "=") == size && strncmp(option, other, size) == 0;
}

/* Appends the values of all options with the name of `first`, unless an earlier one has it. */
static void put_option(struct buffer *out, const struct message_request *request, const char *first)
{
	FOR_EACH_REQUEST_OPTION (option, request) {
		const char *separator = strchr(option, '=');

		if (!has_same_name(option, first))
			continue;
		if (option < first)
			return;
		if (option == first) {
			jsonw_put_name(out, NULL);
			buffer_printf(out, "\"%.*s\":[", (int)strcspn(option, "="), option);
		}
		if (separator)
			jsonw_put_string(out, NULL, separator + 1);
		else
			jsonw_put_bool(out, NULL, true);
	}
	buffer_puts(out, "]");
}

void api_encode_request(struct buffer *out, const struct message_request *request)
{
	buffer_puts(out, "{");
	jsonw_put_string(out, "format", request->json ? "json" : "text");
	jsonw_put_raw(out, "options", "{");
	FOR_EACH_REQUEST_OPTION (option, request)
		put_option(out, request, option);
	buffer_puts(out, "}");
	jsonw_put_raw(out, "arguments", "[");
	for (size_t i = 0; i < request->count; i++)
		jsonw_put_string(out, NULL, request->arguments[i]);
	buffer_puts(out, "]}");
}

static bool append_option(struct buffer *out, const char *name, const json_t *value)
{
	if (json_is_string(value))
		buffer_printf(out, "%s=%s%c", name, json_string_value(value), 0);
	else if (json_is_integer(value))
		buffer_printf(out, "%s=%lld%c", name, json_integer_value(value), 0);
	else if (json_is_true(value))
		buffer_append(out, name, strlen(name) + 1);
	else
		return json_is_false(value) || json_is_null(value);
	return true;
}

static int decode_options(json_t *options, struct buffer *out, struct trumpet_error *error)
{
	size_t total_count = 0;
	const char *name;
	json_t *value;

	if (options && !json_is_object(options))
		return error_set(error, EINVAL, "`options` must be an object");
	json_object_foreach (options, name, value) {
		const size_t count = json_is_array(value) ? json_array_size(value) : 1;

		if ((total_count += count) > MAX_OPTIONS)
			return error_set(error, EINVAL, "a request has at most %d options",
					 MAX_OPTIONS);
		if (strchr(name, '='))
			return error_set(error, EINVAL, "unknown option '%s'", name);
		for (size_t i = 0; i < count; i++)
			if (!append_option(out, name, json_array_get(value, i) ?: value))
				return error_set(error, EINVAL,
						 "the option '%s' must be a string, an integer, a "
						 "boolean or an array of those",
						 name);
	}
	return out->failed ? error_no_memory(error) : 0;
}

static int decode_arguments(const json_t *arguments, struct api_request *request,
			    struct trumpet_error *error)
{
	if ((arguments && !json_is_array(arguments)) || json_array_size(arguments) > MAX_ARGUMENTS)
		return error_set(error, EINVAL,
				 "`arguments` must be an array of at most %d strings",
				 MAX_ARGUMENTS);
	for (size_t i = 0; i < json_array_size(arguments); i++) {
		const char *argument = json_string_value(json_array_get(arguments, i));

		if (!argument)
			return error_set(error, EINVAL, "`arguments[%zu]` must be a string", i);
		if (!VECTOR_PUSH(&request->arguments, argument))
			return error_no_memory(error);
	}
	return 0;
}

int api_decode_request(const char *body, size_t size, struct api_request *request,
		       struct trumpet_error *error)
{
	json_t *options = NULL, *arguments = NULL;
	const char *format = "json";
	json_error_t cause;

	*request = (struct api_request){.document =
						json_loadb(size ? body : "{}", size ?: strlen("{}"),
							   JSON_REJECT_DUPLICATES, &cause)};
	if (!request->document ||
	    json_unpack_ex(request->document, &cause, 0, "{s?s s?o s?o !}", "format", &format,
			   "options", &options, "arguments", &arguments))
		return error_set(
			error, EINVAL,
			"the body must be a JSON object of format, options and arguments: %s",
			cause.text);
	if (strcmp(format, "json") != 0 && strcmp(format, "text") != 0)
		return error_set(error, EINVAL, "`format` must be json or text, not '%s'", format);

	const int rc = decode_options(options, &request->options, error)
			       ?: decode_arguments(arguments, request, error);

	request->message = (struct message_request){.json = strcmp(format, "json") == 0,
						    .arguments = request->arguments.items,
						    .count = request->arguments.count,
						    .options = request->options.bytes.items,
						    .options_size = request->options.bytes.count};
	return rc;
}

void api_request_free(struct api_request *request)
{
	json_decref(request->document);
	VECTOR_FREE(&request->arguments);
	buffer_free(&request->options);
}

/* Responses */

static void put_text_member(struct buffer *out, const char *name, const char *bytes, size_t size)
{
	SCOPED_BUFFER text = {0};

	buffer_append(&text, bytes, size);
	jsonw_put_string(out, name, buffer_cstr(&text));
	out->failed |= text.failed;
}

static void put_data(struct buffer *out, const char *bytes, size_t size)
{
	const size_t capacity = sodium_base64_encoded_len(size, sodium_base64_VARIANT_ORIGINAL);

	buffer_puts(out, "{\"data\":\"");

	char *tail = buffer_reserve(out, capacity);

	if (tail)
		out->bytes.count += strlen(sodium_bin2base64(tail, capacity, (const uint8_t *)bytes,
							     size, sodium_base64_VARIANT_ORIGINAL));
	buffer_puts(out, "\"}\n");
}

static void put_output(struct buffer *out, const char *bytes, size_t size, enum api_output output)
{
	for (size_t part_size; size; bytes += part_size, size -= part_size) {
		const char *newline = memchr(bytes, '\n', size);

		part_size = newline ? (size_t)(newline - bytes) + 1 : size;
		if (output == API_OUTPUT_BINARY) {
			part_size = min_u64(size, DATA_BYTES_PER_LINE);
			put_data(out, bytes, part_size);
		} else if (output == API_OUTPUT_JSON && newline && *bytes == '{') {
			buffer_puts(out, RESULT_PREFIX);
			buffer_append(out, bytes, part_size - 1);
			buffer_puts(out, "}\n");
		} else {
			buffer_puts(out, "{");
			put_text_member(out, "text", bytes, part_size);
			buffer_puts(out, "}\n");
		}
	}
}

void api_encode_message(struct buffer *out, enum message_kind kind, const char *bytes, size_t size,
			enum api_output output)
{
	struct record_id id;

	if (kind == MESSAGE_OUTPUT)
		return put_output(out, bytes, size, output);
	buffer_puts(out, "{");
	if (kind == MESSAGE_END) {
		jsonw_put_bool(out, "done", true);
	} else if (kind == MESSAGE_NOTE) {
		put_text_member(out, "note", bytes, size);
	} else if (kind == MESSAGE_RECORD_ID && size == sizeof(id)) {
		memcpy(&id, bytes, size);
		buffer_printf(out, "\"id\":\"%016" PRIx64 "\"", id.hash);
		jsonw_put_time(out, "time", id.time_ms * NS_PER_MS);
	} else if (kind == MESSAGE_RESUME_TIME && size == sizeof(id.time_ms)) {
		memcpy(&id.time_ms, bytes, size);
		jsonw_put_time(out, "resume", id.time_ms * NS_PER_MS);
	} else if (kind < MESSAGE_KINDS && error_names[kind]) {
		put_text_member(out, "error", bytes, size);
		jsonw_put_string(out, "kind", error_names[kind]);
	}
	buffer_puts(out, "}\n");
}

static const char *get_string(const json_t *object, const char *name)
{
	return json_string_value(json_object_get(object, name));
}

static bool decode_data(const char *encoded, struct buffer *body)
{
	const size_t size = strlen(encoded);
	char *tail = buffer_reserve(body, size);

	return tail && !sodium_base642bin((uint8_t *)tail, size, encoded, size, NULL,
					  &body->bytes.count, NULL, sodium_base64_VARIANT_ORIGINAL);
}

static bool decode_object(const json_t *object, enum message_kind *kind, struct buffer *body)
{
	struct record_id id = {0};
	const char *text;

	if ((text = get_string(object, "data"))) {
		*kind = MESSAGE_OUTPUT;
		return decode_data(text, body);
	}
	if ((text = get_string(object, "id"))) {
		*kind = MESSAGE_RECORD_ID;
		id.hash = strtoull(text, NULL, 16);
		if (timestamp_parse_ms(get_string(object, "time") ?: "", 0, &id.time_ms, NULL))
			return false;
		buffer_append(body, &id, sizeof(id));
	} else if ((text = get_string(object, "resume"))) {
		*kind = MESSAGE_RESUME_TIME;
		if (timestamp_parse_ms(text, 0, &id.time_ms, NULL))
			return false;
		buffer_append(body, &id.time_ms, sizeof(id.time_ms));
	} else if ((text = get_string(object, "error"))) {
		*kind = MESSAGE_FAILURE;
		for (enum message_kind other = 0; other < MESSAGE_KINDS; other++)
			if (error_names[other] &&
			    strcmp(error_names[other], get_string(object, "kind") ?: "") == 0)
				*kind = other;
		buffer_puts(body, text);
	} else if ((text = get_string(object, "text")) || (text = get_string(object, "note"))) {
		*kind = get_string(object, "text") ? MESSAGE_OUTPUT : MESSAGE_NOTE;
		buffer_puts(body, text);
	} else {
		*kind = json_is_true(json_object_get(object, "done")) ? MESSAGE_END : MESSAGE_KINDS;
	}
	return json_is_object(object);
}

bool api_decode_message(const char *line, size_t size, enum message_kind *kind, struct buffer *body)
{
	const size_t prefix_size = strlen(RESULT_PREFIX);

	buffer_clear(body);
	if (size > prefix_size && memcmp(line, RESULT_PREFIX, prefix_size) == 0) {
		*kind = MESSAGE_OUTPUT;
		buffer_append(body, line + prefix_size, size - prefix_size - 1);
		buffer_puts(body, "\n");
		return line[size - 1] == '}' && !body->failed;
	}

	json_t *object = json_loadb(line, size, 0, NULL);
	const bool is_valid = decode_object(object, kind, body);

	json_decref(object);
	return is_valid && !body->failed;
}
