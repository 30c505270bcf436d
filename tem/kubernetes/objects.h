/*
 * What the inventory needs of one API object: its addresses, and the names that they get.
 * Stateless. docs/kubernetes.md has the rules.
 */
#pragma once

#include <jansson.h>

#include "inventory/inventory.h"
#include "util/vector.h"

/* Of several objects with one address, the later kind names it. */
enum kube_kind { KUBE_ENDPOINT_SLICE, KUBE_SERVICE, KUBE_NODE, KUBE_POD, KUBE_KIND_COUNT };

enum kube_attribute {
	KUBE_ATTRIBUTE_NAMESPACE,
	KUBE_ATTRIBUTE_POD,
	KUBE_ATTRIBUTE_WORKLOAD,
	KUBE_ATTRIBUTE_SERVICE,
	KUBE_ATTRIBUTE_NODE,
	KUBE_ATTRIBUTE_COUNT,
};

/* All zeros is empty. */
struct kube_description {
	const struct symbol *values[KUBE_ATTRIBUTE_COUNT]; /* NULL where it has none */
	VECTOR(struct inventory_address) addresses;
	/* Sorted hashes of a pod's labels or a service's selector, each with the namespace. */
	VECTOR(uint64_t) labels;
	bool is_terminating;
	char creation_time[sizeof("2000-01-01T00:00:00Z")];
};

/* Accepts any JSON. False when memory runs out; call kube_description_free in either case. */
bool kube_describe_object(enum kube_kind kind, const json_t *object,
			  struct kube_description *description);
void kube_description_free(struct kube_description *description);
bool kube_description_has_address(const struct kube_description *description,
				  struct inventory_address address);
/* Whether the service has a selector, and the pod has all of its labels. */
bool kube_selector_matches(const struct kube_description *service,
			   const struct kube_description *pod);
