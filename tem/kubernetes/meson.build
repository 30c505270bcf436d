kubernetes_sources = files('config.c', 'json_filter.c', 'model.c', 'objects.c', 'reflector.c', 'watcher.c')
kubernetes_deps = [dependency('yajl'), dependency('yaml-0.1')]
kubernetes = declare_dependency(include_directories: '..', dependencies: kubernetes_deps,
  link_with: static_library('kubernetes', kubernetes_sources, include_directories: '..',
                            dependencies: [internals] + kubernetes_deps))
