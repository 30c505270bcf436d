/*
 * The event definitions of a command line (-e and -E). Their strings last as long as the process.
 * Reading a file blocks.
 */
#pragma once

#include "app/cli/command.h"
#include "language/event.h"
#include "language/event_set.h"

struct event_source {
	const char *text;   /* NUL-terminated, with no other zero byte */
	size_t size;	    /* without the terminator */
	const char *origin; /* for messages: the file's name, "-E", or "-E#2" for the second text */
	bool is_file, owns_text;
};

/* All zeros is empty. */
struct event_sources {
	VECTOR(struct event_source) list;
	unsigned text_count;
	bool has_read_stdin;
	struct logger logger; /* for warnings; all zeros selects cli_log */
};

/* -e FILE and -E TEXT, which repeat, for a struct event_sources. */
extern const struct option_spec event_options[];

/* Adds a file, or standard input for "-", to a struct event_sources. The path is not copied. */
option_setter event_sources_add_file;

/*
 * Prepares the sources for a parser that opens no files, such as a controller's. It prints their
 * warnings, and replaces each text that uses file() by one that has the values. Call it once.
 */
int event_sources_resolve(struct event_sources *sources, struct trumpet_error *error);

/* Replaces all sources, of which there must be one, by the text of `event`. */
int event_sources_replace(struct event_sources *sources, const struct event_def *event,
			  struct trumpet_error *error);

/*
 * Fills the empty `events` in order, which the caller frees even after a failure. With `is_reload`
 * it reads regular files again, and those of file() always. Fails with -EINVAL for an invalid
 * event, or a name that two sources define.
 */
int event_sources_parse(const struct event_sources *sources, bool is_reload,
			struct event_set *events, struct trumpet_error *error);
