"""A job's settings as typed objects, a file for each group. Their defaults live in conf/."""

from unlearn_lab.config.base import NonNegative, Positive
from unlearn_lab.config.data import DataSettings
from unlearn_lab.config.job import Job
from unlearn_lab.config.llc import LLCSettings
from unlearn_lab.config.model import ModelSettings
from unlearn_lab.config.training import PhaseSettings

__all__ = ["DataSettings", "Job", "LLCSettings", "ModelSettings", "NonNegative", "PhaseSettings", "Positive"]
