/* Converts an incident to a message for a Slack incoming webhook. Stateless. Private to this
 * directory. */
#pragma once

/* `incident_json` is a hook message. The caller frees the result, which is NULL if memory runs out.
 */
char *slack_json_format(const char *incident_json);
