library_sources += files(
  'attribute_list.c', 'intervals.c', 'measure_op.c', 'plan.c', 'prefix_cover.c', 'trigger_index.c',
)
