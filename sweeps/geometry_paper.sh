#!/usr/bin/env bash
# The geometry paper's grid: three sizes by three methods, on the Hub's models and data. It needs a GPU.
# Further overrides go on the end, and a later one replaces an earlier one.
exec python -m unlearn_lab -m sweep=geometry_paper experiment=geometry_paper model=1m,8m,28m method=ga,rmu,npo "$@"
