app_sources += files(
  'command.c', 'completion.c', 'manual.c', 'message.c', 'options.c', 'reload.c', 'stop_signal.c',
  'timestamp.c',
)
