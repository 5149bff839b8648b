# Random rows with the class counts of the influential set.
defaults: [influential, _self_]
kind: class_matched
