/* Runs a user's SQL query and prints the rows, for `tem sql`. */
#pragma once

#include "history/database.h"

enum results_style { RESULTS_TABLE, RESULTS_JSON, RESULTS_CSV };

/* Streams the rows to `sink`, or to standard output if that is NULL. */
int results_print(struct database *database, const char *sql, enum results_style style,
		  void (*sink)(void *user, const struct buffer *lines), void *user,
		  struct trumpet_error *error);
