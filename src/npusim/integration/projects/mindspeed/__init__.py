"""Adapters for the extensions that MindSpeed builds with `cpp_extension.load`, by the names that it loads."""

from npusim.integration.projects.mindspeed import attention, experts, lcal, optimisers, products, rotary

__all__ = ["attention", "experts", "lcal", "optimisers", "products", "rotary"]
