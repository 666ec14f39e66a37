"""Imported by the fork server alone, to import the modules in $STILLHOUSE_PRELOAD_MODULES."""

import gc
import os
from contextlib import suppress
from importlib import import_module

# pyarrow's allocator would start a thread, and forking is safe only without threads.
os.environ["JE_ARROW_MALLOC_CONF"] = "background_thread:false"

gc.disable()
import_module("stillhouse.flows.execution.stage_process")
for _module in os.environ.pop("STILLHOUSE_PRELOAD_MODULES", "").split():
    with suppress(Exception):  # the stage reports the error when it imports the module itself
        import_module(_module)
gc.freeze()  # otherwise a collection in a child would copy every page
gc.enable()
