/* The names by which events refer to the inventory's attributes, such as `dst.service`. Stateless.
 */
#pragma once

#include "language/event.h"

/*
 * The length of the name at the start of the `size` bytes of `text`, in any letter case; or 0. It
 * includes a dot that no attribute follows.
 */
size_t attribute_scan_name(const char *text, size_t size);
/* `name` is valid and in lower case. */
struct attribute_subject attribute_get_subject(const char *name);
/* "src", "dst", "client" or "server". */
const char *attribute_end_get_name(enum attribute_end end);
