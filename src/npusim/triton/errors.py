"""Triton's own exceptions."""


class TritonError(Exception):
    pass


class CompilationError(TritonError):
    """The front end rejects the kernel. The message gives each line on the way to the fault."""

    def __init__(self, error_message: str = "") -> None:
        super().__init__(error_message)
        self.error_message = error_message
        self.lines: list[str] = []

    def __str__(self) -> str:
        return "\n".join([*self.lines, self.error_message])


class CompileTimeAssertionFailure(CompilationError):
    pass


class UnsupportedLanguageConstruct(CompilationError):
    pass


class OutOfResources(TritonError):
    """For programs that catch it. A block that is too large breaks the rule `triton.unified_buffer` instead."""
