"""A sweep's jobs are composed by a short cut. Each must be the job that Hydra composes from its own overrides."""

import pytest

from unlearn_lab.sweep.arguments import parse
from unlearn_lab.sweep.compose import jobs_of


@pytest.mark.parametrize(
    "grid",
    [
        "method=ga,rmu seed=0,1 unlearn.lr=1e-3,1e-4",
        "finetune.lr=1e-3,2e-3 model=1m,8m llc.splits=[forget],[retain]",
        "model.rmu_layer=2,3 method=rmu method.c=range(1,3) +method.extra=a,null",
        "data=tofu data.forget_split=forget01,forget05 model.pretrained=true,false",
        "data.max_documents={retain:5},{forget:6} llc=quick,none llc.seed=1,2 seed=3",
    ],
)
def test_each_job_of_a_sweep_is_the_job_of_its_overrides(grid):
    swept = jobs_of(parse(["-m", *grid.split()]))
    assert len({job.name for job in swept}) == len(swept) >= 4
    for job in swept:
        assert [job] == jobs_of(parse(job.overrides))
