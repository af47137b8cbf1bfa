"""The names of a step graph's states, which nothing above the runtime builds or takes apart but this module."""

from bwe.contract import STATE_IN, STATE_OUT


def is_state(name: str) -> bool:
    return name.startswith((STATE_IN, STATE_OUT))


def state_names(key: int | str) -> tuple[str, str]:
    """The input and the output of one state."""
    return f"{STATE_IN}{key}", f"{STATE_OUT}{key}"


def next_state(name: str) -> str:
    """The output that becomes the state input `name` on the next hop."""
    return STATE_OUT + name.removeprefix(STATE_IN)
