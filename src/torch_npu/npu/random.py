"""One generator a device."""

import torch

from npusim.device import runtime
from npusim.device.core import native
from npusim.graphs.capture import check_generator_use, check_seed
from torch_npu.npu._device import Device, _get_device_index, device_count

__all__ = [
    "get_rng_state",
    "get_rng_state_all",
    "initial_seed",
    "manual_seed",
    "manual_seed_all",
    "seed",
    "seed_all",
    "set_rng_state",
    "set_rng_state_all",
]


def _get_generator(device: Device) -> torch.Generator:
    """As upstream's, it reads only the index. Megatron passes `cuda`."""
    runtime.visible_devices()
    index = torch.device(device).index if isinstance(device, (str, torch.device)) else device
    return native.default_generator(_get_device_index(index, optional=True))


def _default_generators() -> tuple[torch.Generator, ...]:
    return tuple(map(native.default_generator, range(device_count())))


def get_rng_state(device: Device = "npu") -> torch.Tensor:
    runtime.start()
    return _get_generator(device).get_state()


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state(new_state: torch.Tensor, device: Device = "npu") -> None:
    _get_generator(device).set_state(new_state.contiguous())


def set_rng_state_all(new_states: list[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def _get_rng_state_offset(device: Device = "npu") -> int:
    check_generator_use("get_offset")
    return _get_generator(device).get_offset()


def _set_rng_state_offset(offset: int, device: Device = "npu") -> None:
    check_generator_use("set_offset")
    _get_generator(device).set_offset(offset)


def manual_seed(seed: int) -> None:
    if device_count():
        check_seed(_get_generator(None), int(seed))
        _get_generator(None).manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    manual_seed(seed)
    for generator in _default_generators():
        generator.manual_seed(int(seed))


def seed() -> None:
    check_generator_use("seed")
    if device_count():
        _get_generator(None).seed()


def seed_all() -> None:
    check_generator_use("seed")
    if device_count():
        manual_seed_all(_get_generator(None).seed())


def initial_seed() -> int:
    runtime.start()
    return _get_generator(None).initial_seed()
