"""Adapters for the extensions that MindSpeed builds with `cpp_extension.load`."""
