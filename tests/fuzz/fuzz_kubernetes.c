/*
 * Responses of the Kubernetes API server, separated by NUL bytes. The first byte of each selects
 * the resource. Whatever they were, empty lists must then leave the inventory empty.
 */
#include "fuzz.h"
#include "kubernetes/reflector.h"

enum { HTTP_OK = 200, HTTP_GONE = 410 };

static void feed_response(struct reflector *reflector, long status, const void *bytes, size_t size)
{
	SCOPED_BUFFER url = {0};

	REQUIRE(reflector_begin_request(reflector, 1, &url));
	if (reflector_feed(reflector, status, bytes, size / 2))
		reflector_feed(reflector, status, (const char *)bytes + size / 2, size - size / 2);
	reflector_end_request(reflector, status);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static const char empty_list[] = "{\"metadata\":{\"resourceVersion\":\"1\"}}";
	struct kube_model *model = kube_model_new();
	struct reflector reflectors[KUBE_KIND_COUNT];

	for (enum kube_kind kind = 0; kind < KUBE_KIND_COUNT; kind++)
		reflectors[kind] = (struct reflector){model, .kind = kind};
	for (size_t start = 0, length; start + 1 < size; start += length + 2) {
		length = strnlen((const char *)data + start + 1, size - start - 1);
		feed_response(&reflectors[data[start] % KUBE_KIND_COUNT], HTTP_OK, data + start + 1,
			      length);
	}
	for (enum kube_kind kind = 0; kind < KUBE_KIND_COUNT; kind++) {
		feed_response(&reflectors[kind], HTTP_GONE, "", 0);
		feed_response(&reflectors[kind], HTTP_OK, empty_list, strlen(empty_list));
		REQUIRE(!kube_model_count_objects(model, kind));
		reflector_free(&reflectors[kind]);
	}
	REQUIRE(!inventory_count_prefixes(kube_model_get_inventory(model)));
	kube_model_free(model);
	return 0;
}
