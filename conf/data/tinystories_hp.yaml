# The geometry paper's data.
retain: roneneldan/TinyStories
forget: andjela-r/mlm-harry-potter
test: roneneldan/TinyStories
forget_test: vapit/HarryPotterQA
splits: {retain: train, forget: train, test: validation, forget_test: train}
max_documents: 50000
max_length: 2048
min_length: 128
