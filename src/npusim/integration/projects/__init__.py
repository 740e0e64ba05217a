"""Each project's adapters. They load only when the project does."""
