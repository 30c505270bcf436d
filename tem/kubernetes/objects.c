#include "kubernetes/objects.h"

#include <errno.h>

#include "kubernetes/json_filter.h"
#include "language/filter_value.h"

/* A CronJob names each Job after the minute for which it is scheduled, since 1970. */
enum { MIN_SCHEDULE_DIGITS = 8 };

/* A value whose hash collides with another's is left out. */
static bool set_value(struct kube_description *description, enum kube_attribute attribute,
		      const char *text, size_t size)
{
	return !size || size > ATTRIBUTE_MAX_VALUE_BYTES ||
	       (description->values[attribute] = symbol_intern(text, size)) || errno == EEXIST;
}

static bool set_text(struct kube_description *description, enum kube_attribute attribute,
		     const char *text)
{
	return set_value(description, attribute, text, strlen(text));
}

bool kube_description_has_address(const struct kube_description *description,
				  struct inventory_address address)
{
	VECTOR_FOR_EACH (own, &description->addresses)
		if (own->address == address.address && own->family == address.family)
			return true;
	return false;
}

/* Ignores anything but one address, such as a host name or the "None" of a headless service. */
static bool add_address(struct kube_description *description, const json_t *value)
{
	const char *text = json_string_value(value) ?: "";
	struct filter_value parsed;

	if (filter_value_parse((struct span){text, strlen(text)}, &parsed, NULL) ||
	    parsed.kind != FILTER_VALUE_ADDRESS || parsed.range.low != parsed.range.high)
		return true;

	const struct inventory_address address = {parsed.range.low, parsed.family,
						  INVENTORY_ANY_VNI};

	return kube_description_has_address(description, address) ||
	       VECTOR_PUSH(&description->addresses, address);
}

/* Adds each element of the array at `path`, or each element's `member` unless that is NULL. */
static bool add_addresses(struct kube_description *description, const json_t *object,
			  const char *path, const char *member)
{
	const json_t *array = json_get_path(object, path);
	bool ok = true;

	for (size_t i = 0; ok && i < json_array_size(array); i++)
		ok = add_address(description,
				 member ? json_object_get(json_array_get(array, i), member)
					: json_array_get(array, i));
	return ok;
}

static int compare_hashes(const void *a, const void *b)
{
	return COMPARE(*(const uint64_t *)a, *(const uint64_t *)b);
}

static bool add_labels(struct kube_description *description, const json_t *object, const char *path)
{
	const uint64_t namespace_hash = hash_string(json_get_text(object, "metadata.namespace"));
	json_t *labels = (json_t *)json_get_path(object, path), *value;
	const char *key;

	json_object_foreach (labels, key, value)
		if (!VECTOR_PUSH(&description->labels,
				 hash_pair(hash_pair(namespace_hash, hash_string(key)),
					   hash_string(json_string_value(value) ?: ""))))
			return false;
	if (description->labels.count)
		qsort(description->labels.items, description->labels.count, sizeof(uint64_t),
		      compare_hashes);
	return true;
}

/* Derives a Deployment's or CronJob's name from its child's, which needs no access to either. */
static struct span find_workload(const json_t *pod)
{
	const json_t *owners = json_get_path(pod, "metadata.ownerReferences");
	const char *name = json_get_text(pod, "metadata.name"), *kind = "";

	for (size_t i = 0; i < json_array_size(owners); i++) {
		const json_t *owner = json_array_get(owners, i);

		/* A node owns the mirror of a static pod. */
		if (json_is_true(json_object_get(owner, "controller")) &&
		    strcmp(json_get_text(owner, "kind"), "Node") != 0) {
			name = json_get_text(owner, "name");
			kind = json_get_text(owner, "kind");
		}
	}

	const char *dash = strrchr(name, '-'), *suffix = dash ? dash + 1 : "";
	const bool has_parent =
		!strcmp(kind, "ReplicaSet")
			? !strcmp(suffix, json_get_text(pod, "metadata.labels.pod-template-hash"))
			: !strcmp(kind, "Job") && strlen(suffix) >= MIN_SCHEDULE_DIGITS &&
				  !suffix[strspn(suffix, "0123456789")];

	return (struct span){name, dash && has_parent ? (size_t)(dash - name) : strlen(name)};
}

static bool describe_pod(const json_t *pod, struct kube_description *description)
{
	const char *phase = json_get_text(pod, "status.phase");
	const struct span workload = find_workload(pod);

	/* The first has its node's address, and the others have released theirs. */
	if (json_is_true(json_get_path(pod, "spec.hostNetwork")) || !strcmp(phase, "Succeeded") ||
	    !strcmp(phase, "Failed"))
		return true;
	return set_text(description, KUBE_ATTRIBUTE_POD, json_get_text(pod, "metadata.name")) &&
	       set_text(description, KUBE_ATTRIBUTE_NODE, json_get_text(pod, "spec.nodeName")) &&
	       set_value(description, KUBE_ATTRIBUTE_WORKLOAD, workload.start, workload.size) &&
	       add_labels(description, pod, "metadata.labels") &&
	       add_address(description, json_get_path(pod, "status.podIP")) &&
	       add_addresses(description, pod, "status.podIPs", "ip");
}

static bool describe_service(const json_t *service, struct kube_description *description)
{
	const bool is_alias = !strcmp(json_get_text(service, "spec.type"), "ExternalName");

	return set_text(description, KUBE_ATTRIBUTE_SERVICE,
			json_get_text(service, "metadata.name")) &&
	       (is_alias || add_labels(description, service, "spec.selector")) &&
	       add_address(description, json_get_path(service, "spec.clusterIP")) &&
	       add_addresses(description, service, "spec.clusterIPs", NULL) &&
	       add_addresses(description, service, "spec.externalIPs", NULL) &&
	       add_addresses(description, service, "status.loadBalancer.ingress", "ip");
}

static bool describe_endpoint_slice(const json_t *slice, struct kube_description *description)
{
	const json_t *endpoints = json_object_get(slice, "endpoints");
	const json_t *service = json_object_get(json_get_path(slice, "metadata.labels"),
						"kubernetes.io/service-name");
	bool ok = set_text(description, KUBE_ATTRIBUTE_SERVICE, json_string_value(service) ?: "");

	for (size_t i = 0; ok && service && i < json_array_size(endpoints); i++)
		ok = add_addresses(description, json_array_get(endpoints, i), "addresses", NULL);
	return ok;
}

bool kube_describe_object(enum kube_kind kind, const json_t *object,
			  struct kube_description *description)
{
	description->is_terminating = *json_get_text(object, "metadata.deletionTimestamp");
	snprintf(description->creation_time, sizeof(description->creation_time), "%s",
		 json_get_text(object, "metadata.creationTimestamp"));
	if (!set_text(description, KUBE_ATTRIBUTE_NAMESPACE,
		      json_get_text(object, "metadata.namespace")))
		return false;
	switch (kind) {
	case KUBE_POD:
		return describe_pod(object, description);
	case KUBE_SERVICE:
		return describe_service(object, description);
	case KUBE_ENDPOINT_SLICE:
		return describe_endpoint_slice(object, description);
	default:
		return set_text(description, KUBE_ATTRIBUTE_NODE,
				json_get_text(object, "metadata.name")) &&
		       add_addresses(description, object, "status.addresses", "address");
	}
}

void kube_description_free(struct kube_description *description)
{
	for (size_t i = 0; i < KUBE_ATTRIBUTE_COUNT; i++)
		symbol_unref(description->values[i]);
	VECTOR_FREE(&description->addresses);
	VECTOR_FREE(&description->labels);
}

bool kube_selector_matches(const struct kube_description *service,
			   const struct kube_description *pod)
{
	size_t match_count = 0;

	VECTOR_FOR_EACH (label, &pod->labels)
		match_count += match_count < service->labels.count &&
			       service->labels.items[match_count] == *label;
	return match_count && match_count == service->labels.count;
}
