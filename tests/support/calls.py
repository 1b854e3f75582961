"""Calls into a vendor's library whose functions return a code."""

from ctypes import byref, c_size_t, c_void_p


def calls_into(library, last_error=lambda: ""):
    """Gives `attempt`, `call` and `create` for what `library()` returns."""

    def attempt(function, *arguments):
        """Call it, with every int as a whole register, and return its code."""
        widened = (c_size_t(value) if isinstance(value, int) else value for value in arguments)
        return getattr(library(), function)(*widened)

    def call(function, *arguments):
        code = attempt(function, *arguments)
        assert code == 0, f"{function} gave {code} {last_error()}"

    def create(function, *arguments):
        """Call a function whose first argument receives a handle or an address, and return that."""
        call(function, byref(made := c_void_p()), *arguments)
        return made.value

    return attempt, call, create
