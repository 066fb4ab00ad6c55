"""What is under test: adaroll or, for `make check-patches`, a transformers with the patch series applied."""

import os
import sys

NATIVE = os.environ.get("TEST_SUBJECT") == "transformers"

if NATIVE:
    sys.modules["adaroll"] = None  # importing it now fails
    from transformers import AdaptiveLogitsWarper, RolloutScorer
    from transformers.generation.rollout import choose, devices, fixed, grow, recent, shared
else:
    from adaroll import AdaptiveLogitsWarper, RolloutScorer
    from adaroll.kv import choose, devices, fixed, shared
    from adaroll.search import grow, recent

__all__ = [
    "NATIVE",
    "AdaptiveLogitsWarper",
    "RolloutScorer",
    "choose",
    "devices",
    "fixed",
    "grow",
    "recent",
    "shared",
]
