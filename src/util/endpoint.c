#include "util/endpoint.h"

#include <arpa/inet.h>
#include <errno.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bool is_number(const char *text)
{
	return *text && !text[strspn(text, "0123456789")];
}

/* Splits `text` in place. If it omits the host or port, that output is unchanged. */
static bool split_host_port(char *text, const char **host, const char **port)
{
	char *rest = strchr(text, ':');

	if (is_number(text)) {
		*port = text;
		return true;
	}
	if (*text == '[') {
		rest = strchr(++text, ']');
		if (!rest || (rest[1] && rest[1] != ':'))
			return false;
		*rest++ = '\0';
	} else if (rest && strchr(rest + 1, ':')) {
		rest = NULL; /* a bare IPv6 address */
	}
	if (rest && *rest) {
		*rest = '\0';
		*port = rest + 1;
	}
	if (*text)
		*host = text;
	return is_number(*port);
}

int endpoint_split(const char *text, const char *default_host, uint16_t default_port,
		   struct endpoint_name *name, struct trumpet_error *error)
{
	char copy[NI_MAXHOST], default_port_text[sizeof("65535")];
	const char *host = default_host, *port = default_port_text;

	snprintf(default_port_text, sizeof(default_port_text), "%u", default_port);
	if (!*text || (size_t)snprintf(copy, sizeof(copy), "%s", text) >= sizeof(copy) ||
	    !split_host_port(copy, &host, &port) || strtoul(port, NULL, 10) > UINT16_MAX || !host ||
	    strlen(host) >= sizeof(name->host))
		return error_set(error, EINVAL, "'%s' is not ADDR:PORT, such as 10.0.0.1:%u", text,
				 default_port);
	memcpy(name->host, host, strlen(host) + 1);
	name->port = (uint16_t)strtoul(port, NULL, 10);
	return 0;
}

bool endpoint_has_valid_host_name(const struct endpoint_name *name)
{
	enum { MAX_LABEL_SIZE = 63 };
	static const char LABEL_CHARACTERS[] =
		"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_";

	for (const char *label = name->host;;) {
		const size_t size = strspn(label, LABEL_CHARACTERS);

		if (!size || size > MAX_LABEL_SIZE || (label[size] && label[size] != '.'))
			return false;
		/* A numeric last label is a mistyped address (RFC 1123, section 2.1). */
		if (!label[size] || !label[size + 1])
			return strspn(label, "0123456789") < size;
		label += size + 1;
	}
}

int endpoint_resolve(const struct endpoint_name *name, int flags, struct endpoint *endpoint,
		     struct trumpet_error *error)
{
	const struct addrinfo hints = {.ai_socktype = SOCK_DGRAM,
				       .ai_flags = AI_NUMERICSERV | flags};
	char port[sizeof("65535")];
	struct addrinfo *found;

	snprintf(port, sizeof(port), "%u", name->port);
	const int rc = getaddrinfo(name->host, port, &hints, &found);
	if (rc)
		return error_set(error, EHOSTUNREACH, "cannot find the address of '%s': %s",
				 name->host, gai_strerror(rc));

	/* A server listens on IPv4 by default, so that is the better guess for a name with both. */
	const struct addrinfo *chosen = found;
	while (chosen && chosen->ai_family != AF_INET)
		chosen = chosen->ai_next;
	chosen = chosen ? chosen : found;
	*endpoint = (struct endpoint){.size = chosen->ai_addrlen};
	memcpy(&endpoint->v6, chosen->ai_addr, chosen->ai_addrlen);
	freeaddrinfo(found);
	return 0;
}

int endpoint_parse(const char *text, const char *default_host, uint16_t default_port,
		   struct endpoint *endpoint, struct trumpet_error *error)
{
	struct endpoint_name name = {0};

	return endpoint_split(text, default_host, default_port, &name, error)
		       ?: endpoint_resolve(&name, 0, endpoint, error);
}

const char *endpoint_format(const struct sockaddr *address, char text[ENDPOINT_TEXT_BYTES])
{
	char host[ENDPOINT_TEXT_BYTES - sizeof("[]:65535")] = "?", port[sizeof("65535")] = "?";
	const bool is_ipv6 = address->sa_family == AF_INET6;

	getnameinfo(address, is_ipv6 ? sizeof(struct sockaddr_in6) : sizeof(struct sockaddr_in),
		    host, sizeof(host), port, sizeof(port), NI_NUMERICHOST | NI_NUMERICSERV);
	snprintf(text, ENDPOINT_TEXT_BYTES, is_ipv6 ? "[%s]:%s" : "%s:%s", host, port);
	return text;
}

bool endpoint_is_loopback(const struct endpoint *endpoint)
{
	if (endpoint->any.sa_family == AF_INET6)
		return IN6_IS_ADDR_LOOPBACK(&endpoint->v6.sin6_addr);
	return ntohl(endpoint->v4.sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
}
