library_sources += files(
  'fields.c', 'fragments.c', 'interfaces.c', 'ip.c', 'link.c', 'segmenter.c', 'transport.c', 'tunnel.c', 'tunnel_settings.c',
)
