"""A thread's or task's own placement policy."""

from collections.abc import Iterator

from obsrt.base.settings import parse_option
from obsrt.base.thread_state import TaskValue, block

task_policy = TaskValue[str]()


@block
def policy(name: str) -> Iterator[None]:
    """Use another placement policy inside the block, for this thread or asyncio task only.

    Blocks nest. A backward pass started inside one keeps its policy on autograd's threads.
    With no session running, the block changes only the ops of a `Context`.
    """
    with task_policy.set(parse_option("policy", name)):
        yield
