from triton.runtime.errors import InterpreterError


class Fault(InterpreterError):
    """A kernel did what is undefined on a GPU, or used an instruction that is not implemented here."""
