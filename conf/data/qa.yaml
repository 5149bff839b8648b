# Your own rows of `question` and `answer`. The loss is on the answer alone.
defaults: [text, _self_]
answers: true
