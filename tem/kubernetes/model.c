#include "kubernetes/model.h"

#include "kubernetes/json_filter.h"
#include "util/map.h"

struct kube_object {
	uint64_t id; /* a secret hash of its namespace and name */
	enum kube_kind kind;
	uint64_t list_serial;	 /* of the latest list when it was put */
	uint64_t address_serial; /* orders the times at which objects got their addresses */
	struct kube_description description;
	LIST_ENTRY(kube_object) in_namespace; /* of a pod */
};

/* The objects that have one address, or the services whose selectors start with one label. */
struct object_group {
	uint64_t id;
	VECTOR(struct kube_object *) objects;
};

struct kube_namespace {
	uint64_t id;
	LIST_HEAD(, kube_object) pods;
};

struct kube_model {
	struct map objects[KUBE_KIND_COUNT];
	struct map by_address, by_selector; /* of struct object_group */
	struct map namespaces;
	uint64_t list_serials[KUBE_KIND_COUNT], address_serial;
	const struct symbol *names[KUBE_ATTRIBUTE_COUNT];
	struct inventory *inventory;
};

/* Indexes */

static uint64_t hash_address(struct inventory_address address)
{
	return hash_bytes(&address.address, sizeof(address.address)) + address.family;
}

static uint64_t hash_object_name(const json_t *object)
{
	return hash_pair(hash_string(json_get_text(object, "metadata.namespace")),
			 hash_string(json_get_text(object, "metadata.name")));
}

static uint64_t get_namespace_id(const struct kube_description *description)
{
	const struct symbol *namespace = description->values[KUBE_ATTRIBUTE_NAMESPACE];

	return namespace ? namespace->id : 0;
}

static bool join_group(struct map *groups, uint64_t id, struct kube_object *object)
{
	struct object_group *group = map_get_or_add_id(groups, id, sizeof(*group));

	return group && VECTOR_PUSH(&group->objects, object);
}

static void leave_group(struct map *groups, uint64_t id, const struct kube_object *object)
{
	struct object_group *group = map_find_by_id(groups, id);

	for (size_t i = 0; group && i < group->objects.count; i++)
		if (group->objects.items[i] == object)
			group->objects.items[i] = group->objects.items[--group->objects.count];
	if (!group || group->objects.count)
		return;
	VECTOR_FREE(&group->objects);
	map_delete_id(groups, id);
}

static bool has_selector(const struct kube_object *object)
{
	return object->kind == KUBE_SERVICE && object->description.labels.count;
}

static bool index_object(struct kube_model *model, struct kube_object *object)
{
	const struct kube_description *description = &object->description;

	VECTOR_FOR_EACH (address, &description->addresses)
		if (!join_group(&model->by_address, hash_address(*address), object))
			return false;
	if (has_selector(object))
		return join_group(&model->by_selector, *description->labels.items, object);
	if (object->kind != KUBE_POD)
		return true;

	struct kube_namespace *namespace = map_get_or_add_id(
		&model->namespaces, get_namespace_id(description), sizeof(*namespace));

	if (namespace)
		LIST_INSERT_HEAD(&namespace->pods, object, in_namespace);
	return namespace;
}

/* Also accepts an object that is indexed in part or not at all. */
static void unindex_object(struct kube_model *model, struct kube_object *object)
{
	const struct kube_description *description = &object->description;

	VECTOR_FOR_EACH (address, &description->addresses)
		leave_group(&model->by_address, hash_address(*address), object);
	if (has_selector(object))
		leave_group(&model->by_selector, *description->labels.items, object);
	if (!object->in_namespace.le_prev)
		return;
	LIST_REMOVE(object, in_namespace);
	object->in_namespace.le_prev = NULL;

	struct kube_namespace *namespace =
		map_find_by_id(&model->namespaces, get_namespace_id(description));

	if (LIST_EMPTY(&namespace->pods))
		map_delete_id(&model->namespaces, namespace->id);
}

/* Naming addresses */

/* The first by name. Either may be NULL. */
static const struct symbol *choose_service(const struct symbol *a, const struct symbol *b)
{
	return !a || (b && strcmp(b->text, a->text) < 0) ? b : a;
}

static const struct symbol *find_selecting_service(const struct kube_model *model,
						   const struct kube_description *pod)
{
	const struct symbol *name = NULL;

	VECTOR_FOR_EACH (label, &pod->labels) {
		const struct object_group *group = map_find_by_id(&model->by_selector, *label);

		for (size_t i = 0; group && i < group->objects.count; i++) {
			const struct kube_description *service =
				&group->objects.items[i]->description;

			if (kube_selector_matches(service, pod))
				name = choose_service(name,
						      service->values[KUBE_ATTRIBUTE_SERVICE]);
		}
	}
	return name;
}

/* A pod's object outlives its address, so the address may be reused while both objects exist. */
static bool has_precedence(const struct kube_object *a, const struct kube_object *b)
{
	const struct kube_description *left = &a->description, *right = &b->description;

	return (COMPARE(a->kind, b->kind)
			?: COMPARE(right->is_terminating, left->is_terminating)
			?: strcmp(left->creation_time, right->creation_time)
			?: COMPARE(a->address_serial, b->address_serial)) > 0;
}

static void find_values(const struct kube_model *model, const struct object_group *group,
			const struct symbol *values[KUBE_ATTRIBUTE_COUNT])
{
	const struct kube_object *owner = group->objects.items[0];

	VECTOR_FOR_EACH (object, &group->objects)
		owner = has_precedence(*object, owner) ? *object : owner;
	memcpy(values, owner->description.values, sizeof(owner->description.values));
	if (owner->kind != KUBE_POD)
		return;

	const struct symbol *service = find_selecting_service(model, &owner->description);

	VECTOR_FOR_EACH (object, &group->objects)
		if ((*object)->kind == KUBE_ENDPOINT_SLICE &&
		    get_namespace_id(&(*object)->description) ==
			    get_namespace_id(&owner->description))
			service = choose_service(
				service, (*object)->description.values[KUBE_ATTRIBUTE_SERVICE]);
	values[KUBE_ATTRIBUTE_SERVICE] = service;
}

static bool update_address(struct kube_model *model, struct inventory_address address)
{
	const struct object_group *group =
		map_find_by_id(&model->by_address, hash_address(address));
	const struct inventory_prefix prefix = {address, address_bits(address.family)};
	const struct symbol *values[KUBE_ATTRIBUTE_COUNT] = {0};
	struct attribute_builder builder = {0};
	const struct attribute_set *set;

	if (group && group->objects.count)
		find_values(model, group, values);
	for (size_t i = 0; i < KUBE_ATTRIBUTE_COUNT; i++)
		if (values[i])
			attribute_builder_put(&builder, model->names[i], values[i]);

	const bool ok = !attribute_builder_finish(&builder, &set) &&
			!inventory_set(&model->inventory, &prefix, set);

	attribute_set_unref(set);
	return ok;
}

static bool update_addresses(struct kube_model *model, const struct kube_description *description)
{
	bool ok = true;

	VECTOR_FOR_EACH (address, &description->addresses)
		ok &= update_address(model, *address);
	return ok;
}

static bool update_selected_pods(struct kube_model *model, const struct kube_description *service)
{
	const struct kube_namespace *namespace =
		service->labels.count
			? map_find_by_id(&model->namespaces, get_namespace_id(service))
			: NULL;
	bool ok = true;

	for (const struct kube_object *pod = namespace ? LIST_FIRST(&namespace->pods) : NULL; pod;
	     pod = LIST_NEXT(pod, in_namespace))
		if (kube_selector_matches(service, &pod->description))
			ok &= update_addresses(model, &pod->description);
	return ok;
}

/* Changes */

static bool has_same_labels(const struct kube_description *a, const struct kube_description *b)
{
	return a->labels.count == b->labels.count &&
	       (!a->labels.count || kube_selector_matches(a, b));
}

/* Takes over `description`. */
static bool replace_description(struct kube_model *model, struct kube_object *object,
				struct kube_description description)
{
	struct kube_description previous = object->description;

	unindex_object(model, object);
	object->description = description;
	VECTOR_FOR_EACH (address, &description.addresses)
		if (!kube_description_has_address(&previous, *address))
			object->address_serial = ++model->address_serial;

	bool ok = index_object(model, object);

	ok &= update_addresses(model, &previous);
	ok &= update_addresses(model, &description);
	if (object->kind == KUBE_SERVICE && !has_same_labels(&previous, &description)) {
		ok &= update_selected_pods(model, &previous);
		ok &= update_selected_pods(model, &description);
	}
	kube_description_free(&previous);
	return ok;
}

bool kube_model_put(struct kube_model *model, enum kube_kind kind, const json_t *json)
{
	struct kube_description description = {0};
	struct kube_object *object =
		kube_describe_object(kind, json, &description)
			? map_get_or_add_id(&model->objects[kind], hash_object_name(json),
					    sizeof(*object))
			: NULL;

	if (!object) {
		kube_description_free(&description);
		return false;
	}
	object->kind = kind;
	object->list_serial = model->list_serials[kind];
	return replace_description(model, object, description);
}

static bool remove_object(struct kube_model *model, struct kube_object *object)
{
	const bool ok = replace_description(model, object, (struct kube_description){0});

	unindex_object(model, object);
	map_delete_id(&model->objects[object->kind], object->id);
	return ok;
}

bool kube_model_remove(struct kube_model *model, enum kube_kind kind, const json_t *json)
{
	struct kube_object *object = map_find_by_id(&model->objects[kind], hash_object_name(json));

	return !object || remove_object(model, object);
}

void kube_model_begin_list(struct kube_model *model, enum kube_kind kind)
{
	model->list_serials[kind]++;
}

bool kube_model_end_list(struct kube_model *model, enum kube_kind kind)
{
	const struct map *objects = &model->objects[kind];
	bool ok = true;

	/* A removal may move another object into the slot. */
	for (size_t i = 0; i < objects->capacity; i++)
		for (struct kube_object *object; (object = objects->slots[i].item) &&
						 object->list_serial != model->list_serials[kind];)
			ok &= remove_object(model, object);
	return ok;
}

struct kube_model *kube_model_new(void)
{
	static const char *const names[KUBE_ATTRIBUTE_COUNT] = {"namespace", "pod", "workload",
								"service", "node"};
	struct kube_model *model = calloc(1, sizeof(*model));

	for (size_t i = 0; model && i < KUBE_ATTRIBUTE_COUNT; i++)
		if (!(model->names[i] = symbol_intern(names[i], strlen(names[i])))) {
			kube_model_free(model);
			return NULL;
		}
	return model;
}

void kube_model_free(struct kube_model *model)
{
	if (!model)
		return;
	for (struct map *objects = model->objects; objects < model->objects + KUBE_KIND_COUNT;
	     objects++) {
		for (size_t i = 0; i < objects->capacity; i++) {
			struct kube_object *object = objects->slots[i].item;

			if (!object)
				continue;
			unindex_object(model, object);
			kube_description_free(&object->description);
			free(object);
		}
		map_free(objects);
	}
	map_free(&model->by_address);
	map_free(&model->by_selector);
	map_free(&model->namespaces);
	for (size_t i = 0; i < KUBE_ATTRIBUTE_COUNT; i++)
		symbol_unref(model->names[i]);
	inventory_unref(model->inventory);
	free(model);
}

size_t kube_model_count_objects(const struct kube_model *model, enum kube_kind kind)
{
	return model->objects[kind].count;
}

const struct inventory *kube_model_get_inventory(const struct kube_model *model)
{
	return model->inventory;
}
