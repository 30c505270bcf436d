#include "kubernetes/config.h"

#include <errno.h>
#include <sodium.h>
#include <yaml.h>

#define SERVICE_ACCOUNT_DIRECTORY "/var/run/secrets/kubernetes.io/serviceaccount"

enum { MAX_FILE_BYTES = 16 << 20 };

static int read_file(struct buffer *out, const char *path, struct trumpet_error *error)
{
	const int rc = buffer_read_file(out, path, MAX_FILE_BYTES, error);

	if (!rc && out->bytes.count > MAX_FILE_BYTES)
		return error_set(error, EINVAL, "%s is larger than %d MiB", path,
				 MAX_FILE_BYTES >> 20);
	return rc;
}

static int load_service_account(struct kube_config *config, struct trumpet_error *error)
{
	const char *host = getenv("KUBERNETES_SERVICE_HOST") ?: "";
	const char *port = getenv("KUBERNETES_SERVICE_PORT") ?: "";

	if (!*host || !*port)
		return error_set(error, EINVAL,
				 "--kubernetes needs --kubeconfig FILE outside a pod, where "
				 "KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT are not set");
	buffer_printf(&config->server, strchr(host, ':') ? "https://[%s]:%s" : "https://%s:%s",
		      host, port);
	return error_add_context(
		error,
		read_file(&config->token, SERVICE_ACCOUNT_DIRECTORY "/token", error)
			?: read_file(&config->authority, SERVICE_ACCOUNT_DIRECTORY "/ca.crt",
				     error),
		"the pod's service account");
}

/* A kubeconfig file */

struct kubeconfig {
	const char *path;
	yaml_document_t document;
	struct trumpet_error *error;
};

/* "" unless `node` is a scalar other than null. */
static const char *get_scalar(const yaml_node_t *node)
{
	const char *text =
		node && node->type == YAML_SCALAR_NODE ? (const char *)node->data.scalar.value : "";

	return strcmp(text, "null") ? text : "";
}

static const yaml_node_t *get_member(struct kubeconfig *file, const yaml_node_t *mapping,
				     const char *name)
{
	if (!mapping || mapping->type != YAML_MAPPING_NODE)
		return NULL;
	for (const yaml_node_pair_t *pair = mapping->data.mapping.pairs.start;
	     pair < mapping->data.mapping.pairs.top; pair++)
		if (!strcmp(get_scalar(yaml_document_get_node(&file->document, pair->key)), name))
			return yaml_document_get_node(&file->document, pair->value);
	return NULL;
}

static const char *get_text(struct kubeconfig *file, const yaml_node_t *mapping, const char *name)
{
	return get_scalar(get_member(file, mapping, name));
}

/* Finds the item called `name` in the list "KINDs", and returns its member KIND. */
static int find_section(struct kubeconfig *file, const char *kind, const char *name,
			const yaml_node_t **section)
{
	char list_name[16];

	snprintf(list_name, sizeof(list_name), "%ss", kind);

	const yaml_node_t *list =
		get_member(file, yaml_document_get_root_node(&file->document), list_name);
	const bool is_list = list && list->type == YAML_SEQUENCE_NODE;

	for (const yaml_node_item_t *id = is_list ? list->data.sequence.items.start : NULL;
	     is_list && id < list->data.sequence.items.top; id++) {
		const yaml_node_t *item = yaml_document_get_node(&file->document, *id);

		*section = get_member(file, item, kind);
		if (!strcmp(get_text(file, item, "name"), name))
			return 0;
	}
	return error_set(file->error, EINVAL, "no %s is named `%s`", kind, name);
}

/* A relative path starts in the kubeconfig's directory. "" reads nothing. */
static int read_named_file(struct kubeconfig *file, const char *name, struct buffer *out)
{
	const char *slash = *name == '/' ? NULL : strrchr(file->path, '/');
	SCOPED_BUFFER path = {0};

	buffer_append(&path, file->path, slash ? slash + 1 - file->path : 0);
	buffer_puts(&path, name);
	return *name ? read_file(out, buffer_cstr(&path), file->error) : 0;
}

/* Reads the Base64 of the member "NAME-data", or else the file that NAME names. */
static int read_pem(struct kubeconfig *file, const yaml_node_t *section, const char *name,
		    struct buffer *out)
{
	char data_name[32];

	snprintf(data_name, sizeof(data_name), "%s-data", name);

	const char *text = get_text(file, section, data_name);

	if (!*text)
		return read_named_file(file, get_text(file, section, name), out);
	if (!buffer_reserve(out, strlen(text)))
		return error_no_memory(file->error);
	return sodium_base642bin((unsigned char *)out->bytes.items, strlen(text), text,
				 strlen(text), " \r\n", &out->bytes.count, NULL,
				 sodium_base64_VARIANT_ORIGINAL)
		       ? error_set(file->error, EINVAL, "%s is not Base64", data_name)
		       : 0;
}

static int read_cluster(struct kubeconfig *file, const char *name, struct kube_config *config)
{
	const yaml_node_t *cluster = NULL;
	const int rc = find_section(file, "cluster", name, &cluster);
	const char *server = get_text(file, cluster, "server");

	if (rc)
		return rc;
	if (strncmp(server, "https://", 8) != 0 && strncmp(server, "http://", 7) != 0)
		return error_set(file->error, EINVAL,
				 "the server of the cluster `%s` is `%s`, which is no https:// URL",
				 name, server);
	buffer_append(&config->server, server,
		      strlen(server) - (server[strlen(server) - 1] == '/'));
	buffer_puts(&config->proxy_url, get_text(file, cluster, "proxy-url"));
	buffer_puts(&config->tls_server_name, get_text(file, cluster, "tls-server-name"));
	config->skips_verification =
		!strcasecmp(get_text(file, cluster, "insecure-skip-tls-verify"), "true");
	return read_pem(file, cluster, "certificate-authority", &config->authority);
}

static int read_user(struct kubeconfig *file, const char *name, struct kube_config *config)
{
	static const char *const unsupported[] = {"exec", "auth-provider", "username", "as"};
	const yaml_node_t *user = NULL;
	int rc = *name ? find_section(file, "user", name, &user) : 0;

	for (size_t i = 0; !rc && i < ARRAY_SIZE(unsupported); i++) {
		const yaml_node_t *member = get_member(file, user, unsupported[i]);

		if (member && (member->type != YAML_SCALAR_NODE || *get_scalar(member)))
			rc = error_set(file->error, EINVAL,
				       "the user `%s` has `%s`, which is not supported; give it a "
				       "token, a tokenFile or a client certificate",
				       name, unsupported[i]);
	}
	rc = rc ?: read_named_file(file, get_text(file, user, "tokenFile"), &config->token);
	if (!config->token.bytes.count)
		buffer_puts(&config->token, get_text(file, user, "token"));
	return rc ?: read_pem(file, user, "client-certificate", &config->certificate)
		  ?: read_pem(file, user, "client-key", &config->key);
}

static int read_current_context(struct kubeconfig *file, struct kube_config *config)
{
	const char *name =
		get_text(file, yaml_document_get_root_node(&file->document), "current-context");
	const yaml_node_t *context = NULL;

	if (!*name)
		return error_set(file->error, EINVAL, "it has no current-context");
	return find_section(file, "context", name, &context)
		       ?: read_cluster(file, get_text(file, context, "cluster"), config)
		       ?: read_user(file, get_text(file, context, "user"), config);
}

static int load_kubeconfig(const char *path, struct kube_config *config,
			   struct trumpet_error *error)
{
	struct kubeconfig file = {path, .error = error};
	SCOPED_BUFFER text = {0};
	yaml_parser_t parser;
	int rc = read_file(&text, path, error);

	if (rc)
		return rc;
	if (!yaml_parser_initialize(&parser))
		return error_no_memory(error);
	yaml_parser_set_input_string(&parser, (unsigned char *)text.bytes.items, text.bytes.count);
	if (yaml_parser_load(&parser, &file.document)) {
		rc = error_add_context(error, read_current_context(&file, config), "%s", path);
		yaml_document_delete(&file.document);
	} else {
		rc = error_set(error, EINVAL, "%s:%zu: %s", path, parser.problem_mark.line + 1,
			       parser.problem ?: "the file is not YAML");
	}
	yaml_parser_delete(&parser);
	return rc;
}

int kube_config_load(const char *path, struct kube_config *config, struct trumpet_error *error)
{
	const int rc =
		path ? load_kubeconfig(path, config, error) : load_service_account(config, error);

	/* A token file may end with a newline, which must not reach an HTTP header. */
	config->token.bytes.count = strcspn(buffer_cstr(&config->token), " \t\r\n");
	return rc ?: config->server.failed || config->token.failed ? error_no_memory(error) : 0;
}

void kube_config_free(struct kube_config *config)
{
	struct buffer *const buffers[] = {
		&config->server,    &config->proxy_url,	  &config->tls_server_name,
		&config->authority, &config->certificate, &config->key,
		&config->token};

	for (size_t i = 0; i < ARRAY_SIZE(buffers); i++)
		buffer_free(buffers[i]);
}
