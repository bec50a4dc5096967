"""Starts obsrt in the interpreter that `obsrt run` becomes, before the program's first line.

Python imports this from PYTHONPATH. It takes itself out of sight, so that the program sees the
path, the environment and the `sitecustomize` that it would have had.
"""

import importlib
import json
import os
import sys


def _start() -> None:
    handover = json.loads(os.environ.pop("_OBSRT_HANDOVER"))
    if handover["pythonpath"] is None:
        del os.environ["PYTHONPATH"]
    else:
        os.environ["PYTHONPATH"] = handover["pythonpath"]
    here = os.path.dirname(__file__)
    sys.path.remove(here)

    this = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
        sys.modules[__name__] = this  # the import system expects to find one
    finally:
        sys.path.append(os.path.dirname(os.path.dirname(here)))  # obsrt may not be installed
        from obsrt.launch import start_watching

        sys.path.pop()
        start_watching(handover["settings"])


_start()
