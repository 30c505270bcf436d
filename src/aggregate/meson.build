library_sources += files(
  'bound_filter.c', 'bounds.c', 'completeness.c', 'evaluator.c', 'evaluator_save.c', 'firings.c',
  'gates.c', 'group_state.c', 'instructions.c', 'key_wire.c', 'measure_select.c', 'program.c',
  'row_schema.c', 'row_table.c', 'row_wire.c', 'sketch.c', 'statistic.c',
)
