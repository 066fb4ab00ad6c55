"""Adaptive decoding and beam search with scored rollouts for transformers. Nothing changes until `patch()`."""

from .adaptive import AdaptiveLogitsWarper
from .patch import patch, patched, unpatch
from .rollout.model_scorers import ClassifierRolloutScorer, RewardRolloutScorer
from .rollout.scorer import GeneratorInfo, Rollouts, RolloutScorer
from .rollout.text_scorers import BaseRolloutScorer, KeywordRolloutScorer, TextScorer

__all__ = [
    "AdaptiveLogitsWarper",
    "BaseRolloutScorer",
    "ClassifierRolloutScorer",
    "GeneratorInfo",
    "KeywordRolloutScorer",
    "RewardRolloutScorer",
    "RolloutScorer",
    "Rollouts",
    "TextScorer",
    "patch",
    "patched",
    "unpatch",
]
