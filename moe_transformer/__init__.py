"""Mixture-of-experts research in JAX. docs/architecture.md has the map and the shape letters."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from moe_transformer.core.allocator import keep_freed_memory
from moe_transformer.core.errors import TrainingError, UserError, suggest, without_secrets
from moe_transformer.core.plug_in_files import accept_changed_code
from moe_transformer.core.registry import load_user_dir, register
from moe_transformer.distributed import cluster

if TYPE_CHECKING:
    from moe_transformer.core.config import Affects, Experiment, Grows, Section, hparams, name_in
    from moe_transformer.data.preparing.command import prepare
    from moe_transformer.decoding import Chat, Request, ensemble, generate, route, sample, score
    from moe_transformer.experiments import (
        check,
        compare,
        compare_ladder,
        prune,
        report,
        scaled,
        scaling,
        sweep,
    )
    from moe_transformer.interop import export_hf, import_hf, upcycle
    from moe_transformer.runs import average, load, quantize
    from moe_transformer.training import (
        evaluate,
        evaluate_tasks,
        fork,
        log_probs,
        make_batch,
        save,
        token_log_probs,
        train,
        watch,
    )

__all__ = [
    "Affects",
    "Chat",
    "Experiment",
    "Grows",
    "Request",
    "Section",
    "TrainingError",
    "UserError",
    "accept_changed_code",
    "average",
    "check",
    "cluster",
    "compare",
    "compare_ladder",
    "ensemble",
    "evaluate",
    "evaluate_tasks",
    "export_hf",
    "fork",
    "generate",
    "hparams",
    "import_hf",
    "load",
    "load_user_dir",
    "log_probs",
    "make_batch",
    "name_in",
    "prepare",
    "prune",
    "quantize",
    "register",
    "report",
    "route",
    "sample",
    "save",
    "scaled",
    "scaling",
    "score",
    "suggest",
    "sweep",
    "token_log_probs",
    "train",
    "upcycle",
    "watch",
    "without_secrets",
]

keep_freed_memory()

# Imported at first use, so that `moe --help` does not wait for JAX.
_HOMES = {
    "Affects": "core.config",
    "Experiment": "core.config",
    "Grows": "core.config",
    "Section": "core.config",
    "hparams": "core.config",
    "name_in": "core.config",
    "prepare": "data.preparing.command",
    "Chat": "decoding",
    "Request": "decoding",
    "ensemble": "decoding",
    "generate": "decoding",
    "sample": "decoding",
    "score": "decoding",
    "route": "decoding",
    "check": "experiments",
    "compare": "experiments",
    "compare_ladder": "experiments",
    "report": "experiments",
    "prune": "experiments",
    "scaled": "experiments",
    "scaling": "experiments",
    "sweep": "experiments",
    "import_hf": "interop",
    "export_hf": "interop",
    "upcycle": "interop",
    "average": "runs",
    "load": "runs",
    "quantize": "runs",
    "evaluate": "training",
    "evaluate_tasks": "training",
    "fork": "training",
    "train": "training",
    "watch": "training",
    "save": "training",
    "make_batch": "training",
    "log_probs": "training",
    "token_log_probs": "training",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name.isidentifier() and importlib.util.find_spec(f"{__name__}.{name}"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
