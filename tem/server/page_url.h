/* Finds the address of the controller's page, which notifications link to. Stateless. */
#pragma once

#include "app/export/http.h"

/*
 * Appends the page's URL: `external_url` unless that is NULL, else one from the `http` settings,
 * and nothing if there is no page. Fails with -EINVAL if `external_url` is not valid.
 */
int page_url_format(const char *external_url, const struct http_settings *http, struct buffer *out,
		    struct trumpet_error *error);
