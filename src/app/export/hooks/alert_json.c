#include "app/export/hooks/alert_json.h"

#include "util/buffer.h"

/* Alertmanager takes only strings. A value that is absent or null is left out. */
static bool set_as_string(json_t *object, const char *name, json_t *value)
{
	if (!value || json_is_null(value))
		return true;
	if (json_is_string(value))
		return json_object_set(object, name, value) == 0;
	if (json_is_number(value))
		return json_object_set_new(object, name,
					   json_sprintf("%.0f", json_number_value(value))) == 0;

	char *text = json_dumps(value, JSON_ENCODE_ANY | JSON_COMPACT | JSON_REAL_PRECISION(15));
	const int rc = json_object_set_new(object, name, json_string(text));

	free(text);
	return rc == 0;
}

/* Alertmanager rejects a dot in a label's name, so `dst.service` becomes "dst_service". */
static bool set_key_label(json_t *labels, const char *key, json_t *value)
{
	char name[128];

	snprintf(name, sizeof(name), "%s", key);

	char *dot = strchr(name, '.');

	if (dot)
		*dot = '_';
	return set_as_string(labels, name, value);
}

static bool copy_member(json_t *object, const json_t *incident, const char *name)
{
	return set_as_string(object, name, json_object_get(incident, name));
}

/* The events that a cause affects change while its incident is open, so they are no labels. */
static bool describe_blind(json_t *labels, json_t *annotations, const json_t *incident)
{
	return json_object_set_new(labels, "alertname", json_string("TrumpetBlind")) == 0 &&
	       copy_member(labels, incident, "host") && copy_member(labels, incident, "cause") &&
	       copy_member(annotations, incident, "events") &&
	       copy_member(annotations, incident, "event");
}

static bool describe_firing(json_t *labels, json_t *annotations, const json_t *incident)
{
	const char *key;
	json_t *value;

	json_object_foreach (json_object_get(incident, "labels"), key, value)
		if (!set_as_string(labels, key, value))
			return false;
	json_object_foreach (json_object_get(incident, "group"), key, value)
		if (!set_key_label(labels, key, value))
			return false;
	return set_as_string(labels, "alertname", json_object_get(incident, "event")) &&
	       copy_member(annotations, incident, "summary") &&
	       copy_member(annotations, incident, "values") &&
	       copy_member(annotations, incident, "peak_values") &&
	       copy_member(annotations, incident, "attributes") &&
	       copy_member(annotations, incident, "missing_hosts") &&
	       set_as_string(annotations, "partial",
			     json_object_get(incident, "partial") ?: json_false());
}

json_t *alert_json_new(const char *incident_json, const char *instance, uint64_t ends_ns)
{
	json_t *incident = json_loads(incident_json, JSON_DECODE_INT_AS_REAL, NULL);
	const char *kind = json_string_value(json_object_get(incident, "kind"));

	json_t *alert = json_pack("{s:{s:s,s:s*},s:{},s:O,s:s}", "labels", "kind", kind, "instance",
				  instance, "annotations", "startsAt",
				  json_object_get(incident, "time"), "endsAt", TIME_TEXT(ends_ns));
	json_t *labels = json_object_get(alert, "labels");
	json_t *annotations = json_object_get(alert, "annotations");

	if (!alert || !kind || !copy_member(annotations, incident, "incident") ||
	    !copy_member(annotations, incident, "description") ||
	    !set_as_string(alert, "generatorURL", json_object_get(incident, "url")) ||
	    !(strcmp(kind, "blind") ? describe_firing : describe_blind)(labels, annotations,
									incident)) {
		json_decref(alert);
		alert = NULL;
	}
	json_decref(incident);
	return alert;
}
