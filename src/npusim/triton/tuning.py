"""`autotune` and `heuristics`. There is nothing to time, so the first configuration that the chip accepts is chosen."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from npusim.triton.kernels import OPTIONS, KernelInterface


class Config:
    """`kwargs` are the kernel's constants. The other settings tune the chip's compiler."""

    def __init__(
        self,
        kwargs: dict[str, Any],
        num_warps: int = 4,
        num_stages: int = 3,
        num_ctas: int = 1,
        maxnreg: int | None = None,
        pre_hook: Callable[[dict[str, Any]], object] | None = None,
        **options: Any,
    ) -> None:
        if unknown := options.keys() - OPTIONS:
            raise TypeError(f"Config got unknown options: {sorted(unknown)}")
        self.kwargs, self.pre_hook, self.options = kwargs, pre_hook, options
        self.num_warps, self.num_stages, self.num_ctas, self.maxnreg = num_warps, num_stages, num_ctas, maxnreg

    def all_kwargs(self) -> dict[str, Any]:
        return {**self.options, **self.kwargs, "num_warps": self.num_warps, "num_stages": self.num_stages}

    def __repr__(self) -> str:
        return ", ".join(f"{name}: {value}" for name, value in self.all_kwargs().items())


class Heuristics(KernelInterface):
    def __init__(self, fn: KernelInterface, arg_names: list[str], values: dict[str, Callable[..., Any]]) -> None:
        self.fn, self.arg_names, self.values = fn, arg_names, values

    def _completed(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        for name, function in self.values.items():
            kwargs[name] = function({**dict(zip(self.arg_names, args)), **kwargs})
        return kwargs

    def accepts(self, *args: Any, **kwargs: Any) -> bool:
        return self.fn.accepts(*args, **self._completed(args, kwargs))

    def run(self, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        return self.fn.run(*args, grid=grid, warmup=warmup, **self._completed(args, kwargs))


class Autotuner(KernelInterface):
    """It makes no trial launches, so what concerns only those, such as `restore_value` or `rep`, has nothing to do."""

    def __init__(
        self,
        fn: KernelInterface,
        configs: Sequence[Config],
        key: Sequence[str],
        prune_configs_by: dict[str, Any] | None = None,
        reset_to_zero: Sequence[str] | None = None,
        restore_value: Sequence[str] | None = None,
        pre_hook: Any = None,
        post_hook: Any = None,
        warmup: Any = None,
        rep: Any = None,
        use_cuda_graph: bool = False,
        do_bench: Any = None,
        cache_results: bool = False,
        auto_prof_dir: str | None = None,
        hints: Any = None,
    ) -> None:
        if hints and not configs:
            raise NotImplementedError(
                "npusim does not simulate the tiling that autotune derives from hints. Give configs."
            )
        self.fn, self.arg_names, self.configs, self.keys = fn, fn.arg_names, list(configs) or [Config({})], list(key)
        self.early_config_prune = (prune_configs_by or {}).get("early_config_prune")
        self.reset_to_zero = list(reset_to_zero or ())
        self.cache: dict[Any, Config] = {}
        self.best_config: Config | None = None

    def _choose(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Config:
        configs = self.configs
        if self.early_config_prune and len(configs) > 1:
            configs = self.early_config_prune(configs, dict(zip(self.arg_names, args)), **kwargs)
        if not configs:
            raise ValueError("No valid autotuner configs after pruning: early_config_prune must keep at least one.")
        for config in configs:
            if clashes := [name for name in config.kwargs if name in kwargs]:
                raise ValueError(f"Conflicting meta-parameters: {', '.join(clashes)}. The autotuner sets them.")
            if self.fn.accepts(*args, **{**config.all_kwargs(), **kwargs}):
                return config
        return configs[0]  # for its error

    def accepts(self, *args: Any, **kwargs: Any) -> bool:
        return self.fn.accepts(*args, **{**self._choose(args, kwargs).all_kwargs(), **kwargs})

    def run(self, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        config, named = self._choose(args, kwargs), {**dict(zip(self.arg_names, args)), **kwargs}
        if not torch.compiler.is_compiling():
            dtypes = [value.dtype for value in named.values() if isinstance(value, torch.Tensor)]
            key = (*(named[name] for name in self.keys if name in named), *dtypes)
            if key not in self.cache and len(self.configs) > 1 and not warmup:
                for name in self.reset_to_zero:  # as after Triton's trials
                    named[name].detach().zero_()
            self.cache[key] = self.best_config = config
        if config.pre_hook:
            config.pre_hook({**named, **config.all_kwargs()})
        return self.fn.run(*args, grid=grid, warmup=warmup, **{**config.all_kwargs(), **kwargs})


def autotune(configs: Sequence[Config], key: Sequence[str], *args: Any, **kwargs: Any) -> Callable[..., Autotuner]:
    return lambda fn: Autotuner(fn, configs, key, *args, **kwargs)


def heuristics(values: dict[str, Callable[..., Any]]) -> Callable[..., Heuristics]:
    return lambda fn: Heuristics(fn, fn.arg_names, values)
