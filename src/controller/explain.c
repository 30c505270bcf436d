/* Describes how an event is distributed over hosts, for `tem explain`. */
#include "controller/address_bound.h"
#include "controller/controller_state.h"

const char *explain_get_plan_name(const struct row_schema *schema)
{
	return schema->is_decided_by_owner ? "by owner"
	       : schema->is_split	   ? "split"
					   : PLAN_EVERY_WINDOW;
}

static void describe_hosts(const struct event_def *event, struct buffer *out)
{
	const bool is_at_source = event->side == AT_SOURCE;
	const char *end = is_at_source ? "source" : "destination",
		   *other = is_at_source ? "destination" : "source";
	struct arena arena = {0};

	buffer_printf(out, "A packet counts at the host that owns its %s, or else its %s.\n", end,
		      other);
	if (address_bound_find(event, event_get_deciding_field(event, 0), &arena))
		buffer_printf(out,
			      "If every %s that it names has an owner, it runs only on those "
			      "hosts,\nand on any that see tunnels.\n",
			      end);
	else
		buffer_puts(out, "It runs on every host.\n");
	arena_free(&arena);
}

static void describe_plan(const struct row_schema *schema, struct buffer *out)
{
	if (schema->is_decided_by_owner)
		buffer_puts(out, "A group that one host owns is decided there, and sent only if it "
				 "can fire.\n");
	if (schema->is_decided_by_owner && schema->event->per.fields & TRUMPET_HOST)
		return;
	if (schema->is_decided_by_owner)
		buffer_puts(out, "For other groups, each");
	else if (schema->is_split)
		buffer_puts(out, "Each");
	else if (schema->event->when)
		buffer_puts(out, "No host can tell from its own packets that the condition is "
				 "false, so each");
	else
		buffer_puts(out, "It reports every group, so each");
	if (schema->is_split)
		return buffer_puts(
			out, " host tests a part of the condition, with its share of any\n"
			     "threshold. On the first report, the controller polls the others.\n");
	buffer_printf(out, "\nhost sends %s every ",
		      schema->keyed ? "a row for each of its groups" : "one row");
	buffer_put_duration(out, schema->event->every_ns);
	buffer_puts(out, " in which it has packets.\n");
}

const char *explain_event(const struct event_def *event, struct buffer *description)
{
	struct row_schema *schema = row_schema_new(event);

	if (!schema)
		return NULL;

	const char *name = explain_get_plan_name(schema);
	describe_hosts(event, description);
	describe_plan(schema, description);
	row_schema_free(schema);
	return name;
}
