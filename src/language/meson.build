library_sources += files(
  'evaluate.c', 'event_set.c', 'expr.c', 'file.c', 'filter_value.c', 'keywords.c', 'lexer.c', 'literal.c',
  'parse_event.c', 'parse_expr.c', 'parse_filter.c', 'print.c', 'quantity.c', 'satisfiability.c',
  'query.c', 'reverse.c', 'sets.c', 'store.c', 'template.c', 'units.c', 'where.c',
  'attributes.c', 'group_key.c', 'list_file.c', 'named_value.c', 'parse_pattern.c', 'patterns.c', 'protocols.c',
  'parse_labels.c', 'slices.c', 'summary.c',
)
