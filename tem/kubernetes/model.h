/*
 * The cluster's objects, and the inventory that follows from them. One thread at a time uses a
 * model. A change costs one update of the inventory for each of the object's addresses; a new
 * selector also visits the pods of its namespace.
 */
#pragma once

#include "kubernetes/objects.h"

struct kube_model;

/* NULL when memory runs out. */
struct kube_model *kube_model_new(void);
/* Accepts NULL. */
void kube_model_free(struct kube_model *model);

/* Adds or replaces the object. Each of these returns false when memory runs out. */
bool kube_model_put(struct kube_model *model, enum kube_kind kind, const json_t *json);
bool kube_model_remove(struct kube_model *model, enum kube_kind kind, const json_t *json);

/* Ending a list removes the objects of that kind that were not put since it began. */
void kube_model_begin_list(struct kube_model *model, enum kube_kind kind);
bool kube_model_end_list(struct kube_model *model, enum kube_kind kind);

size_t kube_model_count_objects(const struct kube_model *model, enum kube_kind kind);
/* It is valid until the next change, unless the caller takes a reference. */
const struct inventory *kube_model_get_inventory(const struct kube_model *model);
