library_sources += files('attribute_set.c', 'changes.c', 'inventory.c', 'timeline.c', 'trie.c')
