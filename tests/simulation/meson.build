simulation = declare_dependency(include_directories: '.',
  link_with: static_library('simulation', 'cluster.c', 'input.c', 'service.c', 'simulation.c', dependencies: internals))
executable('faults', 'faults.c', dependencies: [internals, simulation])
executable('fleet', 'fleet.c', dependencies: [internals, simulation])
