/* Incidents as the alerts of Alertmanager's API v2. Stateless. Private to this directory. */
#pragma once

#include <jansson.h>

#include "util/util.h"

/*
 * Returns the alert for an incident in its JSON form, or NULL when memory runs out. The labels,
 * which identify an alert, are the same for the open and the close. `instance` may be NULL.
 */
json_t *alert_json_new(const char *incident_json, const char *instance, uint64_t ends_ns);
