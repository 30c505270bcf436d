app_sources += files('inventory_csv.c', 'inventory_file.c')
