"""Refuses settings that are valid one by one, but do not fit together."""

from typing import TYPE_CHECKING

from unlearn_lab.config.dotted import key_of

if TYPE_CHECKING:
    from unlearn_lab.config.job import Job


def refuse_conflicts(job: "Job") -> None:
    model, data, forget = job.model, job.data, job.forget
    named_model, named_data = f"model={job.choices['model']}", f"data={job.choices['data']}"
    classifier, source = model.kind == "classifier", "train" if data.labelled else "retain"
    typed = {key_of(override) for override in job.overrides if not override.endswith("=null")}
    faults = {
        "pretrain.epochs must be at least 1. Only finetune and relearn can be skipped.": not job.pretrain.epochs,
        "unlearn.epochs must be at least 1. Only finetune and relearn can be skipped.": not job.unlearn.epochs,
        "finetune.epochs=0 makes the given model the original, and this one is pretrained on the spot.": (
            not job.finetune.epochs and not model.pretrained
        ),
        "Set one of retrain.log and retrain.checkpoints.": bool(job.retrain.log and job.retrain.checkpoints),
        f"retrain.log is a benchmark's log, and {named_data} is no benchmark. Use data=tofu or data=muse.": (
            bool(job.retrain.log) and not data.tables
        ),
        "evaluation.choices and evaluation.tasks are for language models.": (
            classifier and bool(job.evaluation.choices or job.evaluation.tasks)
        ),
        "pretrain.lora_rank is set, and an untrained model has no weights to adapt.": bool(job.pretrain.lora_rank),
        "retrain.checkpoints are whole models, so they cannot be compared with a frozen encoder's head.": (
            model.frozen and bool(job.retrain.checkpoints)
        ),
        f"trainer.devices={job.trainer.devices}, but SLURM is asked for only {job.launcher.gpus} GPUs.": (
            0 < job.launcher.gpus < job.trainer.devices and job.trainer.device != "cpu"
        ),
        f"{named_model} is a classifier, and {named_data} has no labels. Use data=labelled, or a language model.": (
            classifier and not data.labelled
        ),
        "A classifier starts from a published encoder. Leave model.pretrained true, and set model.name.": (
            classifier and not model.pretrained
        ),
        f"model.frozen is for classifiers, and {named_model} is a language model.": model.frozen and not classifier,
        f"data.{source} is not set. Add data.{source}=FILE, FOLDER or HUB_ID.": (
            not data.generator and not job.audit and getattr(data, source) is None
        ),
        f"{named_data} has no forget corpus. Select rows with forget=random, influential or ids.": (
            job.corpus and data.labelled and data.forget is None
        ),
        "data.max_length is over 8,192, the limit for a base that is pretrained on the spot.": (
            not model.pretrained and data.window > 8192
        ),
        "trainer.device=mps is one GPU, so trainer.devices must be 1.": (
            job.trainer.device == "mps" and job.trainer.devices > 1
        ),
        "recovery.tests train for relearn.epochs, which is 0.": bool(job.recovery.tests) and not job.relearn.epochs,
        f"trainer.device={job.trainer.device}, but SLURM is asked for no GPU. Set hydra.launcher.gpus_per_node.": (
            job.launcher.kind == "slurm" and job.trainer.device.startswith("cuda") and not job.launcher.gpus
        ),
        "data.forget is not set. Add data.forget=FILE, FOLDER or HUB_ID, or select rows with forget=random.": (
            job.corpus and not data.generator and data.forget is None
        ),
        f"forget=class_matched needs labels, and {named_data} has none. Use forget=random.": (
            forget.kind == "class_matched" and not data.labelled
        ),
        "forget=ids needs forget.file=FILE, a file of row numbers.": forget.kind == "ids" and not forget.file,
        "Set one of forget.fraction and forget.count.": (
            {"forget.fraction", "forget.count"} <= typed
            or (forget.kind not in ("corpus", "ids") and not (forget.fraction or forget.count))
        ),
    }
    for message, found in faults.items():
        if found:
            raise ValueError(message)
