# Built against the shared library and its public header alone, as a user would build it.
executable('vhost-switch', 'vhost-switch.c', include_directories: include_directories('../include'),
           link_with: libtrumpet, dependencies: dpdk)
