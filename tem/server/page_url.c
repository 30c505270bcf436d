#include "server/page_url.h"

#include <errno.h>
#include <limits.h>
#include <unistd.h>

#include "util/endpoint.h"

enum { MAX_URL_BYTES = 1000 };

static int check_url(const char *url, struct trumpet_error *error)
{
	const char *rest = !strncasecmp(url, "http://", strlen("http://")) ? url + strlen("http://")
			   : !strncasecmp(url, "https://", strlen("https://"))
				   ? url + strlen("https://")
				   : "";
	bool is_valid = *rest && *rest != '/' && strlen(url) <= MAX_URL_BYTES;

	for (const char *c = rest; *c; c++)
		is_valid &= *c > ' ' && *c <= '~' && !strchr("#\"<>|", *c);
	return is_valid ? 0
			: error_set(error, EINVAL,
				    "--page-url must be an http(s) URL of at most %d ASCII "
				    "characters, without spaces or a fragment, not '%s'",
				    MAX_URL_BYTES, url);
}

int page_url_format(const char *external_url, const struct http_settings *http, struct buffer *out,
		    struct trumpet_error *error)
{
	struct endpoint_name name;

	if (external_url) {
		buffer_puts(out, external_url);
		return check_url(external_url, error);
	}
	/* http_start reports an invalid address. */
	if (!http->address || endpoint_split(http->address, "127.0.0.1", HTTP_PORT, &name, NULL) ||
	    !name.port)
		return 0;
	if (!strcmp(name.host, "0.0.0.0") || !strcmp(name.host, "::"))
		gethostname(name.host, HOST_NAME_MAX + 1);

	const char *host = http->names.count ? http->names.items[0] : name.host;
	const bool is_ipv6 = strchr(host, ':');

	buffer_printf(out, "%s://%s%s%s:%u/", http->certificate_file ? "https" : "http",
		      is_ipv6 ? "[" : "", host, is_ipv6 ? "]" : "", name.port);
	return 0;
}
