"""Keeps torch.compile out of the backend.

After a graph break it compiles every Python function that is called, also one that C++ calls.
torch.compiler.disable() would prevent that too, but it imports the compiler and slows each call.
"""

from types import FunctionType
from typing import TypeVar

from torch._C._dynamo import eval_frame

_Marked = TypeVar("_Marked")

_SKIP = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP)


def uncompiled(marked: _Marked) -> _Marked:
    """Makes a function, or each method of a class, run as it is, with all that it calls."""
    for member in vars(marked).values() if isinstance(marked, type) else [marked]:
        function = member.fget if isinstance(member, property) else member
        if isinstance(function, FunctionType):
            eval_frame.set_code_exec_strategy(function.__code__, _SKIP)
            vars(function)["_torchdynamo_disable"] = True  # Nor is it traced as part of its caller.
    return marked
