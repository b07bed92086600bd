"""ReTime: clean, re-time and sample robot demonstrations.

This facade is the one hand-written module. It loads each name on first use, so that
`import retime_nb` costs nothing and only what needs torch imports it.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from retime_nb.conversion.converting import convert as convert
    from retime_nb.curation.curating import curate as curate
    from retime_nb.dataset.dataset import Dataset as Dataset
    from retime_nb.dataset.episode import Episode as Episode
    from retime_nb.dataset.features import Feature as Feature
    from retime_nb.dataset.reader import Reader as Reader
    from retime_nb.dataset.windows import SynchronizationError as SynchronizationError
    from retime_nb.edits.edit_list import EditList as EditList
    from retime_nb.files.errors import DataError as DataError
    from retime_nb.files.errors import RetimeError as RetimeError
    from retime_nb.files.errors import RetimeWarning as RetimeWarning
    from retime_nb.files.errors import UsageError as UsageError
    from retime_nb.formats.opening import open_dataset as open_dataset
    from retime_nb.formats.opening import open_edits as open_edits
    from retime_nb.formats.opening import register_reader as register_reader
    from retime_nb.loading.loader import build_dataloader as build_dataloader
    from retime_nb.loading.loader import cycle as cycle
    from retime_nb.loading.packing import pack as pack
    from retime_nb.methods.method import Method as Method
    from retime_nb.methods.records import Scores as Scores
    from retime_nb.publishing.pushing import push as push
    from retime_nb.quality.checking import check as check
    from retime_nb.review.plots import plot_actions as plot_actions
    from retime_nb.review.plots import plot_draws as plot_draws
    from retime_nb.review.plots import plot_methods as plot_methods
    from retime_nb.review.plots import plot_scores as plot_scores
    from retime_nb.review.report import write_report as write_report
    from retime_nb.review.screen import explore as explore
    from retime_nb.robot.rotations import euler_to_rotation_6d as euler_to_rotation_6d
    from retime_nb.robot.rotations import rotation_6d_to_euler as rotation_6d_to_euler
    from retime_nb.sampling.plan import DrawPlan as DrawPlan
    from retime_nb.sampling.transforms import Transform as Transform
    from retime_nb.sampling.transforms import open_transform as open_transform
    from retime_nb.scoring.cache import ScoreCache as ScoreCache
    from retime_nb.scoring.cache import open_cache as open_cache
    from retime_nb.scoring.job import score as score
    from retime_nb.scoring.pruning import prune as prune
    from retime_nb.scoring.summary import summarize as summarize
    from retime_nb.stats.computing import compute_stats as compute_stats
    from retime_nb.stats.computing import mixture_stats as mixture_stats
    from retime_nb.stats.normalizers import Normalizer as Normalizer
    from retime_nb.stats.stored import write_stats as write_stats
    from retime_nb.survey.table import episodes as episodes
    from retime_nb.trainers.openpi import OpenPiSampler as OpenPiSampler
    from retime_nb.vision.features import visual_features as visual_features

_MODULES = {
    "DataError": "files.errors",
    "Dataset": "dataset.dataset",
    "DrawPlan": "sampling.plan",
    "EditList": "edits.edit_list",
    "Episode": "dataset.episode",
    "Feature": "dataset.reader",
    "Method": "methods.method",
    "Normalizer": "stats.normalizers",
    "OpenPiSampler": "trainers.openpi",
    "Reader": "dataset.reader",
    "RetimeError": "files.errors",
    "RetimeWarning": "files.errors",
    "ScoreCache": "scoring.cache",
    "Scores": "methods.records",
    "SynchronizationError": "dataset.windows",
    "Transform": "sampling.transforms",
    "UsageError": "files.errors",
    "build_dataloader": "loading.loader",
    "check": "quality.checking",
    "compute_stats": "stats.computing",
    "convert": "conversion.converting",
    "curate": "curation.curating",
    "cycle": "loading.loader",
    "episodes": "survey.table",
    "euler_to_rotation_6d": "robot.rotations",
    "explore": "review.screen",
    "mixture_stats": "stats.computing",
    "open_cache": "scoring.cache",
    "open_dataset": "formats.opening",
    "open_edits": "formats.opening",
    "open_transform": "sampling.transforms",
    "pack": "loading.packing",
    "plot_actions": "review.plots",
    "plot_draws": "review.plots",
    "plot_methods": "review.plots",
    "plot_scores": "review.plots",
    "prune": "scoring.pruning",
    "push": "publishing.pushing",
    "register_reader": "formats.opening",
    "rotation_6d_to_euler": "robot.rotations",
    "score": "scoring.job",
    "summarize": "scoring.summary",
    "visual_features": "vision.features",
    "write_report": "review.report",
    "write_stats": "stats.stored",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("retime-nb")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
