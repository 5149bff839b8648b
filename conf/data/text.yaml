# Your own text. Each source is a file, a folder or a Hub id. A test split that is not given is held out.
retain: null
forget: null
test: null
forget_test: null
splits: {retain: train, forget: train, test: test, forget_test: test}
