"""Lets transformers size a model from its config alone, and keeps it from replacing a real checkpoint."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

from npusim.device import absence
from npusim.integration.imports import when_imported
from npusim.integration.patches import sizing, wrap

_FILES = ("model.safetensors", "pytorch_model.bin")


def _has_weights(name: str, where: dict[str, Any]) -> bool:
    """On this machine: nothing is downloaded to be left unread."""
    from transformers.utils import hub

    if os.path.isdir(name):
        folder = os.path.join(name, where.get("subfolder", ""))
        return any(file.endswith((".safetensors", ".bin", ".gguf")) and "model" in file for file in os.listdir(folder))
    quiet = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    files = (file + suffix for file in _FILES for suffix in ("", ".index.json"))
    return os.path.isfile(name) or any(
        hub.cached_file(name, file, local_files_only=True, **where, **quiet) for file in files
    )


def _from_config(
    original: Callable[..., Any], cls: Any, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any
) -> Any:
    import transformers

    name = pretrained_model_name_or_path
    where = {key: kwargs[key] for key in ("cache_dir", "revision", "subfolder") if kwargs.get(key)}
    if name is None or kwargs.get("gguf_file") or _has_weights(str(name), where):
        return original(cls, name, *args, **kwargs)
    if not isinstance(config := kwargs.pop("config", None), transformers.PretrainedConfig):
        dtypes = {key: kwargs.pop(key) for key in ("dtype", "torch_dtype") if key in kwargs}
        config, kwargs = cls.config_class.from_pretrained(config or name, return_unused_kwargs=True, **kwargs)
        kwargs |= dtypes
    config.name_or_path = str(name)
    absence.on_assumption(f"{name} has no weights on this machine, so the model was built from its config.")
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it would list every weight as missing
    try:
        model = original(cls, None, *args, **kwargs | {"config": config, "state_dict": {}})
    finally:
        transformers.logging.set_verbosity(verbosity)
    config.name_or_path = str(name)
    if hasattr(model, "config"):
        model.config.name_or_path = model.name_or_path = str(name)
    if getattr(model, "generation_config", None) and "generation_config" not in kwargs:
        with contextlib.suppress(OSError):  # there is none
            model.generation_config = transformers.GenerationConfig.from_pretrained(name, **where)
    return model


def _save_only_values(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """It deletes the folder's earlier shards before it writes any."""
    return None if sizing.lacks_values(list(model.parameters())) else original(model, *args, **kwargs)


def _checkpoint_only_values(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """It deletes older checkpoints, and a later run would resume from the new one."""
    return None if sizing.lacks_values(list(trainer.model.parameters())) else original(trainer, *args, **kwargs)


def _adapt(module: Any) -> None:
    model = module.PreTrainedModel
    model.from_pretrained = model.from_pretrained.__func__
    wrap(model, "from_pretrained", _from_config)
    model.from_pretrained = classmethod(model.from_pretrained)
    wrap(model, "save_pretrained", _save_only_values)


def apply() -> None:
    when_imported("transformers.modeling_utils", _adapt)
    when_imported(
        "transformers.trainer", lambda module: wrap(module.Trainer, "_save_checkpoint", _checkpoint_only_values)
    )
