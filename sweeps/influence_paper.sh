#!/usr/bin/env bash
# The retraining paper's grid: two models, three data sets, two kinds of forget set, six sizes and three seeds.
# Further overrides go on the end, and a later one replaces an earlier one.
exec python -m unlearn_lab -m sweep=influence_paper experiment=influence_paper \
    model=distilbert,distilbert-frozen data=sst2,trec,imdb seed=0,1,2 \
    forget=random,influential forget.fraction=0.01,0.02,0.05,0.1,0.15,0.2 "$@"
