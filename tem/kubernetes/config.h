/*
 * How to reach the API server: from the current context of a kubeconfig file, or from the service
 * account of the pod that the process runs in. Stateless.
 */
#pragma once

#include "util/buffer.h"

/* All zeros is empty. Each buffer is empty if it is not configured. */
struct kube_config {
	struct buffer server; /* a URL without a trailing slash */
	struct buffer proxy_url, tls_server_name;
	struct buffer authority, certificate, key; /* PEM */
	struct buffer token;
	bool skips_verification;
};

/*
 * Reads `path`, or the pod's environment if that is NULL, and the files that it names. Returns 0 or
 * a negative errno; call kube_config_free in either case.
 */
int kube_config_load(const char *path, struct kube_config *config, struct trumpet_error *error);
void kube_config_free(struct kube_config *config);
