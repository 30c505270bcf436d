subdir('simulation')
subdir('unit')
subdir('dpdk')
subdir('fuzz')
