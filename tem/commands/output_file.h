/* Writes a command's result to `path`, where NULL and "-" mean standard output. Stateless. */
#pragma once

#include "util/buffer.h"

/* Fails if output_file_write would lack the directory or the permission. Changes no file. */
int output_file_check(const char *path, struct trumpet_error *error);
int output_file_write(const char *path, const struct buffer *content, struct trumpet_error *error);
