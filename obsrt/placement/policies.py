"""A thread's own placement policy."""

import contextlib
from collections.abc import Iterator

from obsrt.errors import ConfigError
from obsrt.settings import DECLARATIONS
from obsrt.thread_state import ThreadValue

thread_policy = ThreadValue[str]()


@contextlib.contextmanager
def policy(name: str) -> Iterator[None]:
    """Use another placement policy inside the block, on this thread only.

    Blocks nest. A backward pass started inside one keeps its policy on autograd's threads.
    With no session running, the block changes only the ops of a `Context`.
    """
    with thread_policy.set(parse_policy(name)):
        yield


def parse_policy(name: object) -> str:
    try:
        return str(DECLARATIONS["policy"].parse(str(name)))
    except ValueError as error:
        raise ConfigError(f"policy cannot be {name!r}: {error}") from None
